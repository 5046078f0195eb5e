// Each rank has a thread that sends its shares to whoever asks, whatever the rank is doing. It
// outlives the model: it goes on until every other rank has said that it will ask no more.
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <condition_variable>
#include <map>
#include <thread>

#include "comm/communicator.h"
#include "shard/gather_backend.h"

namespace bucketred {
namespace {

constexpr int kRequestTag = 0, kShareTag = 1;
constexpr int64_t kGoodbye = -1;  // In place of a unit's number.

// What a back end shares with its threads.
struct Server {
  const Units units;
  const std::shared_ptr<Communicator> communicator;
  const int process_id = getpid();
  std::atomic<bool> has_left = false;
};

struct ServerThreads {
  const int process_id = getpid();
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::weak_ptr<Server>> servers;
  int running = 0;
  std::atomic<std::chrono::steady_clock::time_point> last_request;
};

// Never destroyed: a thread that waits for a rank that has died outlives static destructors.
ServerThreads& threads() {
  static auto* instance = new ServerThreads;
  return *instance;
}

void start_thread(void (*task)(const Server&), std::shared_ptr<Server> server) {
  const std::lock_guard lock(threads().mutex);
  std::thread([task, server = std::move(server)]() mutable {
    task(*server);
    server.reset();
    const std::lock_guard lock(threads().mutex);
    --threads().running;
    threads().changed.notify_all();
  }).detach();
  ++threads().running;
}

Work send_request(const Server& server, int owner, int64_t number) {
  const at::Tensor request = at::empty({1}, at::kLong);
  *request.data_ptr<int64_t>() = number;
  return server.communicator->send(request, owner, kRequestTag);
}

// The runs of `owner` as messages of their own, which can go straight to their place. Or nothing,
// if they are so short that its share travels as one.
std::vector<Run> separate_runs(const Unit& unit, int owner) {
  constexpr int64_t kBytes = 128 << 10;  // Copying less takes less time than a message does.
  std::vector<Run> runs;
  std::ranges::copy_if(unit.shares.runs, std::back_inserter(runs),
                       [&](const Run& run) { return run.rank == owner; });
  if (runs.size() > 1 && unit.shares.share * unit.width() < std::ssize(runs) * kBytes) runs.clear();
  return runs;
}

// On a side stream, since the rank's own may be waiting for the rank that asks.
at::Tensor on_host(const at::Tensor& share) {
  if (share.is_cpu()) return share;
  const c10::impl::VirtualGuardImpl device(share.device().type());
  const c10::StreamGuard aside(
      device.getStreamFromGlobalPool(share.device(), /*isHighPriority=*/true));
  return share.cpu();
}

void send_share(Communicator& communicator, const Unit& unit, int client) {
  const at::Tensor share = on_host(unit.share);
  const std::vector<Run> runs = separate_runs(unit, unit.rank);
  Work work = runs.empty() ? communicator.send(share, client, kShareTag) : Work();
  for (const Run& run : runs) {
    work.append(communicator.send(share.narrow(0, run.offset, run.numel), client, kShareTag));
  }
  work.wait();
}

// After a failure, those who ask find their connection closed, or wait for the group's timeout.
void serve(const Server& server) {
  Communicator& communicator = *server.communicator;
  try {
    const at::Tensor request = at::empty({1}, at::kLong);
    for (int clients = communicator.size() - 1; clients > 0;) {
      const int client = communicator.receive_from_any(request, kRequestTag);
      const int64_t unit = *request.const_data_ptr<int64_t>();
      try {
        unit == kGoodbye ? void(--clients)
                         : send_share(communicator, server.units.at(unit), client);
      } catch (const Error&) {
        --clients;  // That rank is lost.
      }
      threads().last_request = std::chrono::steady_clock::now();
    }
  } catch (const std::exception&) {
  }
}

void say_goodbye(const Server& server) {
  for (int other = 0; other < server.communicator->size(); ++other) {
    try {
      if (other != server.communicator->rank()) send_request(server, other, kGoodbye).wait();
    } catch (const Error&) {
      // It has gone first.
    }
  }
}

// On a thread, since the garbage collector must not wait for another rank.
void leave(const std::shared_ptr<Server>& server) {
  if (!server->has_left.exchange(true)) start_thread(say_goodbye, server);
}

class ServedGatherBackend final : public GatherBackend {
 public:
  ServedGatherBackend(Units units, std::shared_ptr<Communicator> communicator)
      : server_(new Server{std::move(units), std::move(communicator)}) {
    start_thread(serve, server_);
    const std::lock_guard lock(threads().mutex);
    std::erase_if(threads().servers, [](const auto& other) { return other.expired(); });
    threads().servers.push_back(server_);
  }

  ~ServedGatherBackend() override {
    if (getpid() == server_->process_id) {
      leave(server_);
    } else {  // In a forked child, Gloo would wait for threads that are the parent's.
      std::ignore = new std::shared_ptr<Server>(server_);
    }
  }

  const Units& units() const override { return server_->units; }
  Prefetch prefetch() const override { return Prefetch::cap; }

  std::unique_ptr<UnshardHandle> start(size_t number) override {
    auto handle = std::make_unique<Handle>(*this, units()[number]);
    unless_lost([&] { handle->request(number); });
    return handle;
  }

 private:
  class Handle final : public UnshardHandle {
   public:
    // It allocates all before it asks for anything.
    Handle(ServedGatherBackend& backend, const Unit& unit)
        : backend_(backend), unit_(unit), whole_(backend.host_buffers.take(unit)) {
      for (const Run& run : unit.shares.runs) {
        if (run.rank == unit.rank || shares_.contains(run.rank)) continue;
        const bool is_staged = separate_runs(unit, run.rank).empty();
        shares_[run.rank] = is_staged ? unit.allocate(unit.shares.share, at::kCPU) : at::Tensor();
      }
    }

    ~Handle() override {
      try {
        backend_.unless_lost([&] { work_.wait(); });
      } catch (const Error&) {
        // The next gather throws it.
      }
    }

    void request(size_t number) {
      const Server& server = *backend_.server_;
      for (const auto& [owner, share] : shares_) {
        if (getpid() != server.process_id || server.has_left) refuse_fork_or_exit();
        if (share.defined()) work_.append(server.communicator->receive(share, owner, kShareTag));
        for (const Run& run : separate_runs(unit_, owner)) {
          const at::Tensor place = whole_.narrow(0, unit_.place_of(run), run.numel);
          work_.append(server.communicator->receive(place, owner, kShareTag));
        }
        work_.append(send_request(server, owner, static_cast<int64_t>(number)));
      }
    }

    at::Tensor get() override {
      unit_.unpack(unit_.share.cpu(), unit_.rank, whole_);
      backend_.unless_lost([&] { work_.wait(); });
      for (const auto& [owner, share] : shares_) {
        if (share.defined()) unit_.unpack(share, owner, whole_);
      }
      return unit_.device.is_cpu() ? whole_ : whole_.to(unit_.device);
    }

   private:
    ServedGatherBackend& backend_;
    const Unit& unit_;
    const at::Tensor whole_;
    std::map<int, at::Tensor> shares_;  // By owner. Undefined if its runs go straight to the whole.
    Work work_;
  };

  // After a failure, the messages that follow would not match.
  void unless_lost(c10::function_ref<void()> action) {
    if (loss_) throw *loss_;
    try {
      action();
    } catch (const Error& error) {
      throw loss_.emplace(error);
    }
  }

  const std::shared_ptr<Server> server_;
  std::optional<Error> loss_;
};

}  // namespace

std::unique_ptr<GatherBackend> make_served_gather_backend(
    Units units, std::shared_ptr<Communicator> communicator) {
  return std::make_unique<ServedGatherBackend>(std::move(units), std::move(communicator));
}

void finish_serving(std::chrono::milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  ServerThreads& all = threads();
  if (getpid() != all.process_id) return;
  std::unique_lock lock(all.mutex);
  const auto servers = std::exchange(all.servers, {});
  lock.unlock();
  for (const auto& each : servers) {
    if (const std::shared_ptr<Server> server = each.lock()) leave(server);
  }
  lock.lock();
  all.last_request = Clock::now();
  while (all.running > 0 && Clock::now() < all.last_request.load() + timeout) {
    all.changed.wait_until(lock, all.last_request.load() + timeout);
  }
}

}  // namespace bucketred
