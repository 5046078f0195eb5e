#include "shard/gather_server.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <condition_variable>
#include <thread>

#include "shard/gather_backend.h"

namespace bucketred {

struct GatherServer::State {
  const std::shared_ptr<const Units> units;
  const std::shared_ptr<Communicator> communicator;
  const int process_id = getpid();
  std::atomic<bool> has_left = false;
};

namespace {

using Clock = std::chrono::steady_clock;
using StatePtr = std::shared_ptr<GatherServer::State>;

constexpr int kRequestTag = 0;
constexpr int64_t kGoodbye = -1;

struct Threads {
  const int process_id = getpid();
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::weak_ptr<GatherServer::State>> servers;
  int running = 0;
  std::atomic<Clock::time_point> last_request;
};

// Never destroyed: a thread that waits for a rank that has died outlives static destructors.
Threads& threads() {
  static auto* instance = new Threads;
  return *instance;
}

void start_thread(void (*task)(const GatherServer::State&), StatePtr state) {
  const std::lock_guard lock(threads().mutex);
  std::thread([task, state = std::move(state)]() mutable {
    task(*state);
    state.reset();
    const std::lock_guard lock(threads().mutex);
    --threads().running;
    threads().changed.notify_all();
  }).detach();
  ++threads().running;
}

Work send_request(Communicator& communicator, int owner, int64_t number) {
  const at::Tensor request = at::empty({1}, at::kLong);
  *request.data_ptr<int64_t>() = number;
  return communicator.send(request, owner, kRequestTag);
}

// Beside the rank's own streams, which may be waiting for the rank that asks.
at::Tensor on_host(const at::Tensor& share) {
  if (share.is_cpu()) return share;
  const c10::impl::VirtualGuardImpl device(share.device().type());
  const c10::StreamGuard aside(
      device.getStreamFromGlobalPool(share.device(), /*isHighPriority=*/true));
  return share.cpu();
}

void send_share(Communicator& communicator, const Unit& unit, int asker) {
  const at::Tensor share = on_host(unit.share);
  const std::vector<Run> runs = GatherServer::parts_of(unit, unit.rank);
  Work work = runs.empty() ? communicator.send(share, asker, GatherServer::kShareTag) : Work();
  for (const Run& run : runs) {
    work.append(
        communicator.send(share.narrow(0, run.offset, run.numel), asker, GatherServer::kShareTag));
  }
  work.wait();
}

// After a failure, those who ask find their connection closed, or wait for the group's timeout.
void serve(const GatherServer::State& state) {
  Communicator& communicator = *state.communicator;
  try {
    const at::Tensor request = at::empty({1}, at::kLong);
    for (int askers = communicator.size() - 1; askers > 0;) {
      const int asker = communicator.receive_from_any(request, kRequestTag);
      const int64_t number = *request.const_data_ptr<int64_t>();
      try {
        number == kGoodbye ? void(--askers)
                           : send_share(communicator, state.units->at(number), asker);
      } catch (const Error&) {
        --askers;  // That rank is lost.
      }
      threads().last_request = Clock::now();
    }
  } catch (const std::exception&) {
  }
}

void say_goodbye(const GatherServer::State& state) {
  for (int other = 0; other < state.communicator->size(); ++other) {
    try {
      if (other != state.communicator->rank())
        send_request(*state.communicator, other, kGoodbye).wait();
    } catch (const Error&) {
      // It has gone first.
    }
  }
}

// On a thread, since the garbage collector must not wait for another rank.
void leave(const StatePtr& state) {
  if (!state->has_left.exchange(true)) start_thread(say_goodbye, state);
}

}  // namespace

GatherServer::GatherServer(std::shared_ptr<const Units> units,
                           std::shared_ptr<Communicator> communicator)
    : state_(new State{std::move(units), std::move(communicator)}) {
  start_thread(serve, state_);
  const std::lock_guard lock(threads().mutex);
  std::erase_if(threads().servers, [](const auto& other) { return other.expired(); });
  threads().servers.push_back(state_);
}

GatherServer::~GatherServer() {
  if (getpid() == state_->process_id) {
    leave(state_);
  } else {
    new StatePtr(state_);  // In a forked child, Gloo would wait for threads that are the parent's.
  }
}

Work GatherServer::ask(int owner, size_t unit) {
  if (getpid() != state_->process_id || state_->has_left) refuse_outsider();
  return send_request(*state_->communicator, owner, static_cast<int64_t>(unit));
}

std::vector<Run> GatherServer::parts_of(const Unit& unit, int owner) {
  constexpr int64_t kBytes = 128 << 10;  // Copying less takes less time than a message does.
  std::vector<Run> runs;
  std::ranges::copy_if(unit.shares.runs, std::back_inserter(runs),
                       [&](const Run& run) { return run.rank == owner; });
  if (runs.size() > 1 && unit.shares.share * unit.width() < std::ssize(runs) * kBytes) runs.clear();
  return runs;
}

void GatherServer::finish_all(std::chrono::milliseconds patience) {
  Threads& all = threads();
  if (getpid() != all.process_id) return;
  std::unique_lock lock(all.mutex);
  const auto servers = std::exchange(all.servers, {});
  lock.unlock();
  for (const auto& server : servers) {
    if (const StatePtr state = server.lock()) leave(state);
  }
  lock.lock();
  all.last_request = Clock::now();
  while (all.running > 0 && Clock::now() < all.last_request.load() + patience) {
    all.changed.wait_until(lock, all.last_request.load() + patience);
  }
}

}  // namespace bucketred
