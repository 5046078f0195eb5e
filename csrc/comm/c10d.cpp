#include "comm/c10d.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <cstring>
#include <list>

#include "comm/foreign.h"
#include "comm/pair_sums.h"

namespace bucketred {
namespace {

constexpr int kTag = 0;

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

// A list of shares would cost NCCL a copy of them all. Torch 2.13 has renamed these two.
template <typename Group>
auto scatter_flat(Group& group, at::Tensor mine, at::Tensor all) {
  if constexpr (requires { group.reduce_scatter_single(mine, all); }) {
    return group.reduce_scatter_single(mine, all);
  } else {
    return group._reduce_scatter_base(mine, all);
  }
}

template <typename Group>
auto gather_flat(Group& group, at::Tensor all, at::Tensor mine) {
  if constexpr (requires { group.all_gather_single(all, mine); }) {
    return group.all_gather_single(all, mine);
  } else {
    return group._allgather_base(all, mine);
  }
}

class C10dChannel final : public ControlChannel {
 public:
  C10dChannel(std::shared_ptr<Communicator> wire, AbortSignal& abort_signal)
      : wire_(std::move(wire)), abort_signal_(abort_signal) {}

  int rank() const override { return wire_->rank(); }
  int size() const override { return wire_->size(); }

  // A ledger's cost is all in hops, and Gloo's collectives are rings, with a hop or two for each
  // rank. Here each hop doubles the number of ranks whose words a rank has. Those that reach it
  // twice do no harm to an OR, so the size need not be a power of two.
  void raw_or(std::span<uint64_t> words) override {
    const int rank = wire_->rank(), size = wire_->size();
    if (size == 1) return;
    abort_signal_.begin_exchange();
    // Copies, because a transfer that failed may still use its tensor.
    const at::Tensor sent = at::empty({std::ssize(words)}, at::kLong);
    // Gloo lets a message be shorter than its buffer, and aborts the process if it is longer.
    const at::Tensor received =
        at::empty({std::max<int64_t>(std::ssize(words), kFrameWords)}, at::kLong);
    for (int distance = 1; distance < size; distance *= 2) {
      std::memcpy(sent.data_ptr(), words.data(), words.size_bytes());
      const auto receiving = wire_->receive(received, (rank + size - distance) % size, kTag);
      const auto sending = wire_->send(sent, (rank + distance) % size, kTag);
      receiving->wait();
      sending->wait();
      const auto* theirs = static_cast<const uint64_t*>(received.const_data_ptr());
      for (uint64_t& word : words) word |= *theirs++;
    }
  }

 private:
  const std::shared_ptr<Communicator> wire_;
  AbortSignal& abort_signal_;
};

class GlooMail final : public Mail {
 public:
  explicit GlooMail(std::shared_ptr<Communicator> wire) : wire_(std::move(wire)) {}

  int rank() const override { return wire_->rank(); }
  int size() const override { return wire_->size(); }

  std::unique_ptr<Work> send(const at::Tensor& message, int target, int tag) override {
    return wire_->send(message, target, tag);
  }

  std::unique_ptr<Work> receive(const at::Tensor& message, int source, int tag) override {
    return wire_->receive(message, source, tag);
  }

  int receive_from_any(const at::Tensor& message, int tag) override {
    return wire_->receive_from_any(message, tag);
  }

 private:
  const std::shared_ptr<Communicator> wire_;
};

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(C10dGroups communicators)
      : connect_(std::move(communicators.connect)),
        abort_signal_(std::move(communicators.abort_signal)),
        is_for_transactions_(communicators.are_for_transactions),
        channel_(std::make_shared<Communicator>(std::move(communicators.host), abort_signal_,
                                                Communicator::Purpose::rounds),
                 *abort_signal_) {}

  void hang_up() override { abort_signal_->give_up(); }

  ControlChannel& channel() override { return channel_; }

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    return at::empty({numel}, at::TensorOptions(device).dtype(type));
  }

  bool is_ordered(c10::Device device) override { return connection(device).is_ordered; }

  bool takes_terms(c10::Device device) const override {
    return device.is_cpu() && is_for_transactions_;
  }

  std::unique_ptr<Work> sum(const at::Tensor& tensor, const Term& term) override {
    abort_signal_->rank_status()->note_bucket();
    if (takes_terms(tensor.device())) {
      if (!pair_sums_) pair_sums_.emplace(connection(at::kCPU).wire);
      return pair_sums_->launch(tensor, term);
    }
    std::vector<at::Tensor> tensors{as_real(tensor)};
    return launch(tensor, [&](c10d::ProcessGroup& group) { return group.allreduce(tensors); });
  }

  std::unique_ptr<Work> scatter(const at::Tensor& all, const at::Tensor& mine) override {
    abort_signal_->rank_status()->note_bucket();
    const auto collective = [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> outputs{as_real(mine)};
      if (is_nccl(mine)) return scatter_flat(group, outputs[0], as_real(all));
      std::vector<std::vector<at::Tensor>> inputs{as_real(all).chunk(size())};
      return group.reduce_scatter(outputs, inputs);
    };
    return launch(mine, collective, /*has_future=*/false);
  }

  // Moving bytes spares the back end from knowing every dtype.
  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int source) override {
    return launch(tensor, [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> tensors{tensor.view(at::kByte)};
      c10d::BroadcastOptions options;
      options.rootRank = source;
      return group.broadcast(tensors, options);
    });
  }

  std::unique_ptr<Work> gather(const at::Tensor& mine, const at::Tensor& all) override {
    return launch(mine, [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> inputs{mine.view(at::kByte)};
      if (is_nccl(mine)) return gather_flat(group, all.view(at::kByte), inputs[0]);
      std::vector<std::vector<at::Tensor>> outputs{all.view(at::kByte).chunk(size())};
      return group.allgather(outputs, inputs);
    });
  }

  Reach reach(c10::Device device) override {
    return device.is_cpu() && !is_ordered(device) ? Reach::pairs : Reach::collectives;
  }

  // Gloo's own reduce-scatter moves twice the bytes that this needs for one, and its all-gather
  // copies the result twice.
  std::unique_ptr<Work> exchange(const Messages& sent, const Messages& received) override {
    abort_signal_->rank_status()->note_bucket();
    return connection(at::kCPU).wire->exchange(sent, received, kTag);
  }

 private:
  struct Connection {
    c10::Device device;
    std::shared_ptr<Communicator> wire;
    bool is_ordered;
  };

  const Connection& connection(c10::Device device) {
    for (const Connection& known : connections_) {
      const bool is_of_its_type = known.device.type() == device.type();
      if (known.is_ordered && !device.is_cpu() ? known.device == device : is_of_its_type) {
        return known;
      }
    }
    auto [group, is_ordered, aborter] = connect_(device);
    const auto wire = std::make_shared<Communicator>(
        std::move(group), abort_signal_, Communicator::Purpose::rounds, std::move(aborter));
    return connections_.emplace_back(Connection{device, wire, is_ordered});
  }

  bool is_nccl(const at::Tensor& tensor) { return tensor.is_cuda() && is_ordered(tensor.device()); }

  template <typename Collective>
  std::unique_ptr<Work> launch(const at::Tensor& tensor, const Collective& collective,
                               bool has_future = true) {
    if (tensor.numel() == 0) return std::make_unique<CompletedWork>();
    Communicator& wire = *connection(tensor.device()).wire;
    const c10::DeviceGuard guard(tensor.device());
    const foreign::OwnLaunches own;
    return wire.launch(collective, has_future);
  }

  // First, so that it goes last: it keeps the owners of the communicators alive.
  std::function<DeviceGroup(c10::Device)> connect_;
  const std::shared_ptr<AbortSignal> abort_signal_;
  const bool is_for_transactions_;
  C10dChannel channel_;
  std::list<Connection> connections_;
  std::optional<PairSums> pair_sums_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(C10dGroups communicators) {
  return std::make_unique<C10dTransport>(std::move(communicators));
}

std::shared_ptr<Mail> make_gloo_mail(c10::intrusive_ptr<c10d::ProcessGroup> group,
                                     std::shared_ptr<AbortSignal> abort_signal) {
  return std::make_shared<GlooMail>(std::make_shared<Communicator>(
      std::move(group), std::move(abort_signal), Communicator::Purpose::weights));
}

}  // namespace bucketred
