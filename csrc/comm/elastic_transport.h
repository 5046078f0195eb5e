#pragma once

#include <c10/util/FunctionRef.h>

#include <thread>

#include "comm/transport.h"
#include "core/error.h"
#include "monitor/abort_signal.h"

namespace bucketred {

// One set of members, and how they reach each other.
struct Generation {
  std::unique_ptr<Transport> transport;
  std::shared_ptr<AbortSignal> abort_signal;
  std::vector<int> labels;
};

// One stable transport over changing members: it forwards to that of the current generation. A
// launch that fails says so only when it is waited for, so a loss never cuts a backward short.
// The generation changes only under the group's lock, while no other thread uses it.
class ElasticTransport final : public Transport, private ControlChannel {
 public:
  ElasticTransport() { drop(); }

  void follow(Generation generation) {
    now_ = std::move(generation);
    restart();
  }

  // Lets go of the generation. Nothing may be in flight, or ever be waited for.
  void drop() {
    if (now_.transport) {
      abort();
      if (auto memory = inner().retire()) retired_.push_back(std::move(memory));
    }
    now_ = {make_solo_transport(), std::make_shared<AbortSignal>(), {0}};
  }

  // Has a thread free the memory of dropped generations, which nobody needs to wait for.
  void clean_up() {
    if (!retired_.empty()) std::thread([gone = std::exchange(retired_, {})] {}).detach();
  }

  // Throws a PeerLost if the generation is over.
  void check() const { now_.abort_signal->check(); }
  void check_not_interrupted() const { now_.abort_signal->check_not_interrupted(); }

  ControlChannel& channel() override { return *this; }
  void abort() override { now_.abort_signal->give_up(); }
  bool is_ordered(c10::Device device) override { return inner().is_ordered(device); }
  bool has_fused_sum(c10::Device device) const override { return inner().has_fused_sum(device); }
  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    return inner().allocate(numel, type, device);
  }
  bool can_use(const at::Tensor& tensor) const override { return inner().can_use(tensor); }

  // Over c10d, dropping a generation has closed its sockets.
  bool can_reuse_retired_memory() const override {
    return std::ranges::none_of(retired_, &RetiredMemory::can_be_written);
  }

  Work all_reduce(const at::Tensor& tensor, const SumOptions& options) override {
    return launch([&] { return inner().all_reduce(tensor, options); });
  }
  Work reduce_scatter(const at::Tensor& all, const at::Tensor& mine) override {
    return launch([&] { return inner().reduce_scatter(all, mine); });
  }
  Work all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    return launch([&] { return inner().all_gather(mine, all); });
  }
  Work broadcast(const at::Tensor& tensor, int source) override {
    return launch([&] { return inner().broadcast(tensor, source); });
  }
  Work all_to_all(const at::Tensor& input, at::IntArrayRef input_sizes, const at::Tensor& output,
                  at::IntArrayRef output_sizes) override {
    return launch([&] { return inner().all_to_all(input, input_sizes, output, output_sizes); });
  }

 private:
  int rank() const override { return inner().rank(); }
  int size() const override { return inner().size(); }
  int label(int rank) const override { return now_.labels.at(rank); }
  void raw_or(std::span<uint64_t> words) override { inner().channel().raw_or(words); }

  Transport& inner() const { return *now_.transport; }

  Work launch(c10::function_ref<Work()> collective) {
    try {
      check();
      return collective();
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::peer_lost) throw;
      now_.abort_signal->abort(error.what());
      return Work([error] { throw error; });
    }
  }

  Generation now_;
  std::vector<std::shared_ptr<RetiredMemory>> retired_;
};

}  // namespace bucketred
