#include "transport/c10d.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <cstring>
#include <map>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/error.h"

namespace bucketred {
namespace {

constexpr char kLostInRound[] =
    "A rank has died, or did not reach this round before the process group's timeout. A rank that "
    "runs no backward in a step must call model.reduce() or model.abort_step().";

constexpr char kLostWithWeights[] =
    "A rank that holds a slice of these weights has died, or has ended. If some ranks go on "
    "reading "
    "a sharded model after others are done, end the script with torch.distributed.barrier().";

// A Gloo collective keeps a copy of the launching thread's state, where backward has put a Python
// object. Gloo's thread would need the GIL to free it, and aborts the process if the interpreter is
// exiting by then. So the object is hidden from the back end.
template <typename Action>
auto call_back_end(const Action& action, const char* advice = kLostInRound) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  const auto restore =
      c10::make_scope_exit([saved = Objects::get_state()] { Objects::set_state(saved); });
  Objects::set_state({});
  try {
    return action();
  } catch (const std::exception& error) {
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    throw Error(Error::Kind::peer_lost,
                std::string(advice) + " The back end said: " +
                    (from_torch ? from_torch->what_without_backtrace() : error.what()));
  }
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

class C10dFlight final : public Flight {
 public:
  explicit C10dFlight(c10::intrusive_ptr<c10d::Work> work, const char* advice = kLostInRound)
      : work_(std::move(work)), advice_(advice) {}

  void wait() override {
    call_back_end([&] { return work_->wait(); }, advice_);
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  const char* advice_;
};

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

// Gloo's own reduce-scatter moves twice the bytes that this needs for one, and its all-gather
// copies the result twice.
class PairFlight final : public Flight {
 public:
  PairFlight(c10d::ProcessGroup& group, const Messages& sent, const Messages& received) {
    constexpr int kTag = 0;  // Between two ranks, messages of one tag keep their order.
    const int rank = group.getRank(), size = group.getSize();
    call_back_end([&] {
      for (int distance = 1; distance < size; ++distance) {
        const int source = (rank + size - distance) % size, target = (rank + distance) % size;
        for (const at::Tensor& message : received[source]) {
          std::vector<at::Tensor> one{message};
          works_.push_back(group.recv(one, source, kTag));
        }
        for (const at::Tensor& message : sent[target]) {
          std::vector<at::Tensor> one{message};
          works_.push_back(group.send(one, target, kTag));
        }
      }
    });
  }

  void wait() override {
    for (const auto& work : std::exchange(works_, {})) call_back_end([&] { return work->wait(); });
  }

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

class C10dChannel final : public Channel {
 public:
  explicit C10dChannel(c10::intrusive_ptr<c10d::ProcessGroup> group)
      : group_(std::move(group)), rank_(group_->getRank()), size_(group_->getSize()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  // A ledger's cost is all in hops, and Gloo's collectives are rings, with a hop or two for each
  // rank. Here each hop doubles the number of ranks whose words a rank has. Those that reach it
  // twice do no harm to an OR, so the size need not be a power of two.
  void merge(std::span<uint64_t> words) override {
    if (words.empty() || size_ == 1) return;
    // Copies, because a transfer that failed may still use its tensor.
    std::vector<at::Tensor> sent{at::empty({std::ssize(words)}, at::kLong)};
    std::vector<at::Tensor> received{at::empty({std::ssize(words)}, at::kLong)};
    for (int distance = 1; distance < size_; distance *= 2) {
      std::memcpy(sent[0].data_ptr(), words.data(), words.size_bytes());
      call_back_end([&] {
        const auto receiving = group_->recv(received, (rank_ + size_ - distance) % size_, kTag);
        const auto sending = group_->send(sent, (rank_ + distance) % size_, kTag);
        receiving->wait();
        sending->wait();
      });
      const auto* theirs = static_cast<const uint64_t*>(received[0].const_data_ptr());
      for (uint64_t& word : words) word |= *theirs++;
    }
  }

 private:
  static constexpr int kTag = 0;  // Between two ranks, messages of one tag keep their order.

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  int rank_, size_;
};

class GlooMail final : public Mail {
 public:
  explicit GlooMail(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  int rank() const override { return gloo_->getRank(); }
  int size() const override { return gloo_->getSize(); }

  std::unique_ptr<Flight> send(const at::Tensor& message, int target, int tag) override {
    return launch(message, [&](auto& one) { return gloo_->send(one, target, tag); });
  }

  std::unique_ptr<Flight> receive(const at::Tensor& message, int source, int tag) override {
    return launch(message, [&](auto& one) { return gloo_->recv(one, source, tag); });
  }

  int receive_from_any(const at::Tensor& message, int tag) override {
    constexpr std::chrono::hours kCentury(24 * 365 * 100);
    const auto receive = [&] {
      std::vector<at::Tensor> one{message};
      const auto work = gloo_->recvAnysource(one, tag);
      work->wait(kCentury);
      return work->sourceRank();
    };
    return call_back_end(receive, kLostWithWeights);
  }

 private:
  template <typename Transfer>
  static std::unique_ptr<Flight> launch(const at::Tensor& message, const Transfer& transfer) {
    std::vector<at::Tensor> one{message};
    return std::make_unique<C10dFlight>(
        call_back_end([&] { return transfer(one); }, kLostWithWeights), kLostWithWeights);
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(c10::intrusive_ptr<c10d::ProcessGroup> host,
                std::function<Communicator(c10::Device)> connect)
      : connect_(std::move(connect)), channel_(std::move(host)) {
    ++alive_;
  }

  ~C10dTransport() override { --alive_; }

  Channel& channel() override { return channel_; }

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    return at::empty({numel}, at::TensorOptions(device).dtype(type));
  }

  bool is_ordered(c10::Device device) override { return communicator(device).ordered; }
  bool has_company() const override { return alive_ > 1; }

  std::unique_ptr<Flight> sum(const at::Tensor& tensor, const Term&) override {
    std::vector<at::Tensor> tensors{as_real(tensor)};
    return launch(tensor, [&](c10d::ProcessGroup& group) { return group.allreduce(tensors); });
  }

  std::unique_ptr<Flight> scatter(const at::Tensor& all, const at::Tensor& mine) override {
    return launch(mine, [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> outputs{as_real(mine)};
      if (is_nccl(mine)) return scatter_flat(group, outputs[0], as_real(all));
      std::vector<std::vector<at::Tensor>> inputs{as_real(all).chunk(size())};
      return group.reduce_scatter(outputs, inputs);
    });
  }

  // Moving bytes spares the back end from knowing every dtype.
  std::unique_ptr<Flight> broadcast(const at::Tensor& tensor, int source) override {
    return launch(tensor, [&](c10d::ProcessGroup& group) {
      std::vector<at::Tensor> tensors{tensor.view(at::kByte)};
      c10d::BroadcastOptions options;
      options.rootRank = source;
      return group.broadcast(tensors, options);
    });
  }

  std::unique_ptr<Flight> gather(const at::Tensor& mine, const at::Tensor& all) override {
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

  std::unique_ptr<Flight> exchange(const Messages& sent, const Messages& received) override {
    return std::make_unique<PairFlight>(*communicator(at::kCPU).group, sent, received);
  }

 private:
  const Communicator& communicator(c10::Device device) {
    auto known = communicators_.find(device.type());
    if (known != communicators_.end()) return known->second;
    return communicators_.emplace(device.type(), connect_(device)).first->second;
  }

  bool is_nccl(const at::Tensor& tensor) { return tensor.is_cuda() && is_ordered(tensor.device()); }

  template <typename Collective>
  std::unique_ptr<Flight> launch(const at::Tensor& tensor, const Collective& collective) {
    if (tensor.numel() == 0) return std::make_unique<Landed>();
    c10d::ProcessGroup& group = *communicator(tensor.device()).group;
    const c10::DeviceGuard guard(tensor.device());
    return std::make_unique<C10dFlight>(call_back_end([&] { return collective(group); }));
  }

  static inline std::atomic<int> alive_ = 0;

  // First, so that it goes last: it keeps the owners of the communicators alive.
  std::function<Communicator(c10::Device)> connect_;
  C10dChannel channel_;
  std::map<c10::DeviceType, Communicator> communicators_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(c10::intrusive_ptr<c10d::ProcessGroup> host,
                                               std::function<Communicator(c10::Device)> connect) {
  return std::make_unique<C10dTransport>(std::move(host), std::move(connect));
}

std::shared_ptr<Mail> make_gloo_mail(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  return std::make_shared<GlooMail>(group->getBackend(at::kCPU));
}

}  // namespace bucketred
