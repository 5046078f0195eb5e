#include "comm/c10d.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <cstring>
#include <list>

#include "comm/foreign.h"
#include "comm/pairwise.h"

namespace bucketred {
namespace {

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

std::vector<int64_t> bytes_of(const std::vector<at::Tensor>& parts) {
  std::vector<int64_t> bytes;
  for (const at::Tensor& part : parts) bytes.push_back(static_cast<int64_t>(part.nbytes()));
  return bytes;
}

// Torch 2.13 has renamed the flat collectives, so each is called by the name that it has.
class C10dTransport final : public Transport, private ControlChannel {
 public:
  explicit C10dTransport(C10dGroups groups)
      : groups_(std::move(groups)), host_(communicator_of(std::move(groups_.host))) {}

  ControlChannel& channel() override { return *this; }
  void abort() override { groups_.abort_signal->give_up(); }
  bool is_ordered(c10::Device device) override { return connection(device).is_ordered; }

  // Gloo's own all-reduce serves unless a sum must be able to end at any moment.
  bool has_fused_sum(c10::Device device) const override {
    return device.is_cpu() && groups_.are_for_transactions;
  }

  Work all_reduce(const at::Tensor& tensor, const SumOptions& options) override {
    groups_.abort_signal->rank_status()->note_bucket();
    if (has_fused_sum(tensor.device())) {
      if (!pairwise_sums_) pairwise_sums_.emplace(connection(at::kCPU).communicator);
      return pairwise_sums_->launch(tensor, options);
    }
    if (tensor.numel() == 0) return {};
    std::vector<at::Tensor> tensors{as_real(tensor)};
    return launch(tensor, [&](c10d::ProcessGroup& group) { return group.allreduce(tensors); });
  }

  Work reduce_scatter(const at::Tensor& all, const at::Tensor& mine) override {
    groups_.abort_signal->rank_status()->note_bucket();
    if (mine.numel() == 0) return {};
    const auto collective = [&](auto& group) {
      at::Tensor output = as_real(mine), input = as_real(all);
      if (!is_nccl(mine)) {  // A list of shares would cost NCCL a copy of them all.
        std::vector<at::Tensor> outputs{output};
        std::vector<std::vector<at::Tensor>> inputs{input.chunk(size())};
        return group.reduce_scatter(outputs, inputs);
      } else if constexpr (requires { group.reduce_scatter_single(output, input); }) {
        return group.reduce_scatter_single(output, input);
      } else {
        return group._reduce_scatter_base(output, input);
      }
    };
    return launch(mine, collective, /*has_future=*/false);
  }

  // Here and below, moving bytes spares the back end from knowing every dtype.
  Work all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    if (mine.numel() == 0) return {};
    return launch(mine, [&](auto& group) {
      at::Tensor output = all.view(at::kByte), input = mine.view(at::kByte);
      if (!is_nccl(mine)) {
        std::vector<at::Tensor> inputs{input};
        std::vector<std::vector<at::Tensor>> outputs{output.chunk(size())};
        return group.allgather(outputs, inputs);
      } else if constexpr (requires { group.all_gather_single(output, input); }) {
        return group.all_gather_single(output, input);
      } else {
        return group._allgather_base(output, input);
      }
    });
  }

  Work broadcast(const at::Tensor& tensor, int source) override {
    if (tensor.numel() == 0) return {};
    return launch(tensor, [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> tensors{tensor.view(at::kByte)};
      return group.broadcast(tensors, {.rootRank = source});
    });
  }

  Work all_to_all(const at::Tensor& input, at::IntArrayRef input_sizes, const at::Tensor& output,
                  at::IntArrayRef output_sizes) override {
    const std::vector<at::Tensor> sent = split_by_rank(input, input_sizes);
    const std::vector<at::Tensor> received = split_by_rank(output, output_sizes);
    if (goes_in_pairs(input.device())) {
      received[rank()].copy_(sent[rank()]);
      return pairwise::all_to_all(
          begin_in_pairs(), [&](int other) { return std::vector{sent[other]}; },
          [&](int other) { return std::vector{received[other]}; });
    }
    return launch(input, [&](auto& group) {
      at::Tensor to = output.view(at::kByte), from = input.view(at::kByte);
      std::vector<int64_t> to_sizes = bytes_of(received), from_sizes = bytes_of(sent);
      if constexpr (requires { group.all_to_all_single(to, from, to_sizes, from_sizes); }) {
        return group.all_to_all_single(to, from, to_sizes, from_sizes);
      } else {
        return group.alltoall_base(to, from, to_sizes, from_sizes);
      }
    });
  }

  Work reduce_scatter_slices(ReduceScatterBucket& bucket) override {
    if (!goes_in_pairs(bucket.device)) return Transport::reduce_scatter_slices(bucket);
    return pairwise::reduce_scatter(begin_in_pairs(), *this, bucket);
  }

  Work all_gather_slices(SlicedBucket bucket) override {
    if (!goes_in_pairs(bucket.buffer.device())) {
      return Transport::all_gather_slices(std::move(bucket));
    }
    return pairwise::all_gather(begin_in_pairs(), std::move(bucket));
  }

 private:
  struct Connection {
    c10::Device device;
    std::shared_ptr<Communicator> communicator;
    bool is_ordered;
  };

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }

  // A ledger's cost is all in latency, and Gloo's collectives are rings, with a hop or two for each
  // rank. Here each hop doubles the number of ranks whose words a rank has. Those that reach it
  // twice do no harm to an OR, so the size need not be a power of two.
  void raw_or(std::span<uint64_t> words) override {
    const int rank = host_->rank(), size = host_->size();
    if (size == 1) return;
    groups_.abort_signal->begin_exchange();
    // Copies, because a transfer that failed may still use its tensor.
    const at::Tensor sent = at::empty({std::ssize(words)}, at::kLong);
    // Gloo lets a message be shorter than its buffer, and aborts the process if it is longer.
    const at::Tensor received =
        at::empty({std::max<int64_t>(std::ssize(words), kFrameWords)}, at::kLong);
    for (int distance = 1; distance < size; distance *= 2) {
      std::memcpy(sent.data_ptr(), words.data(), words.size_bytes());
      Work hop = host_->receive(received, (rank + size - distance) % size, /*tag=*/0);
      hop.append(host_->send(sent, (rank + distance) % size, /*tag=*/0));
      hop.wait();
      const auto* theirs = static_cast<const uint64_t*>(received.const_data_ptr());
      for (uint64_t& word : words) word |= *theirs++;
    }
  }

  std::shared_ptr<Communicator> communicator_of(c10::intrusive_ptr<c10d::ProcessGroup> group,
                                                std::shared_ptr<Aborter> aborter = nullptr) const {
    return std::make_shared<Communicator>(std::move(group), groups_.abort_signal,
                                          Communicator::Purpose::rounds, std::move(aborter));
  }

  const Connection& connection(c10::Device device) {
    for (const Connection& known : connections_) {
      const bool is_of_its_type = known.device.type() == device.type();
      if (known.is_ordered && !device.is_cpu() ? known.device == device : is_of_its_type) {
        return known;
      }
    }
    auto [group, is_ordered, aborter] = groups_.connect(device);
    const auto communicator = communicator_of(std::move(group), std::move(aborter));
    return connections_.emplace_back(Connection{device, communicator, is_ordered});
  }

  bool is_nccl(const at::Tensor& tensor) { return tensor.is_cuda() && is_ordered(tensor.device()); }

  bool goes_in_pairs(c10::Device device) { return device.is_cpu() && !is_ordered(device); }

  Communicator& begin_in_pairs() {
    groups_.abort_signal->rank_status()->note_bucket();
    return *connection(at::kCPU).communicator;
  }

  Work launch(const at::Tensor& tensor,
              c10::function_ref<Communicator::TorchWork(c10d::ProcessGroup&)> collective,
              bool has_future = true) {
    Communicator& communicator = *connection(tensor.device()).communicator;
    const c10::DeviceGuard guard(tensor.device());
    const foreign::OwnLaunches own;
    return communicator.launch(collective, has_future);
  }

  C10dGroups groups_;  // First, so that it goes last: `connect` keeps the groups' owners alive.
  const std::shared_ptr<Communicator> host_;
  std::list<Connection> connections_;
  std::optional<pairwise::AllReduce> pairwise_sums_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(C10dGroups groups) {
  return std::make_unique<C10dTransport>(std::move(groups));
}

}  // namespace bucketred
