// Stands for torch's ProcessGroupNCCL. nccl.cpp has its life and its launches, and collectives.cpp
// turns each collective into transfers.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "c10d/communicator.h"

namespace simulated_card {

struct NcclOptions : c10d::Backend::Options {
  explicit NcclOptions(bool is_high_priority_stream = false)
      : Options("nccl", std::chrono::minutes(10)),
        is_high_priority_stream(is_high_priority_stream) {}

  struct Config {
    int blocking = 1;
  };

  bool is_high_priority_stream;
  Config config;
};

class Nccl final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
       c10::intrusive_ptr<NcclOptions> options);
  ~Nccl() override;

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<NcclOptions> options() const { return options_; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }

  // Sends and receives do not move it.
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void setSequenceNumberForGroup() override {}

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;
  bool is_connected();
  void abort() override;
  void shutdown() override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  Handle endCoalescing() override;

  Handle allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  Handle allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  Handle reduce(Tensors&, const c10d::ReduceOptions&) override;
  Handle broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  Handle allgather(TensorLists&, Tensors&, const c10d::AllgatherOptions&) override;
  Handle _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override;
  Handle allgather_into_tensor_coalesced(Tensors&, Tensors&,
                                         const c10d::AllgatherOptions&) override;
  Handle reduce_scatter(Tensors&, TensorLists&, const c10d::ReduceScatterOptions&) override;
  Handle _reduce_scatter_base(at::Tensor&, at::Tensor&, const c10d::ReduceScatterOptions&) override;
  Handle reduce_scatter_tensor_coalesced(Tensors&, Tensors&,
                                         const c10d::ReduceScatterOptions&) override;
  Handle gather(TensorLists&, Tensors&, const c10d::GatherOptions&) override;
  Handle scatter(Tensors&, TensorLists&, const c10d::ScatterOptions&) override;
  Handle alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  Handle alltoall_base(at::Tensor&, at::Tensor&, std::vector<int64_t>&, std::vector<int64_t>&,
                       const c10d::AllToAllOptions&) override;
  Handle send(Tensors&, int peer, int tag) override;
  Handle recv(Tensors&, int peer, int tag) override;
  Handle barrier(const c10d::BarrierOptions&) override;

 private:
  struct Batch {
    std::vector<Call> calls;
    Tensors outputs;
    bool is_async = true;
    bool is_barrier = false;
  };

  // Inside `startCoalescing`, these only add to the batch.
  Handle submit(Batch batch);
  Handle submit_one_way(Transfer::Kind kind, const Tensors& tensors, int peer);

  Handle launch(const Batch& batch, std::optional<int> only_peer = {});
  std::shared_ptr<Communicator> communicator_for(at::Device device, std::optional<int> only_peer);
  std::vector<std::shared_ptr<Communicator>> communicators();
  std::string name() const;

  const c10::intrusive_ptr<c10d::Store> store_;
  const c10::intrusive_ptr<NcclOptions> options_;
  const bool waits_block_;
  bool is_eager_ = false;
  int connected_for_all_ = 0;
  std::optional<at::Device> last_device_;
  std::optional<Batch> batch_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> was_aborted_ = false;
  std::atomic<bool> was_shut_down_ = false;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
};

}  // namespace simulated_card
