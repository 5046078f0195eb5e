#include "monitor/peer_monitor.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace bucketred::monitor {
namespace {

constexpr uint32_t kGoodbye = 2, kLoss = 3;
constexpr int kFateBits = 8;
constexpr uint64_t kMostDropped = UINT32_MAX >> kFateBits;

// For the others to finish what a dead rank had finished.
constexpr Seconds kGrace(0.4);

// For the news of a loss to catch up with the back end's error.
constexpr Seconds kNewsDelay(0.25);

struct PeerMonitors {
  std::mutex mutex;
  std::set<PeerMonitor*> all;
  const int process_id = getpid();
};

// Python frees few wrappers when it exits, and its own exit handlers may still run rounds.
PeerMonitors& peer_monitors() {
  static PeerMonitors* instance = nullptr;  // Set under the GIL, as the first peer monitor is made.
  static const int registered = std::atexit([] {
    if (!instance || instance->process_id != getpid()) return;
    const std::lock_guard lock(instance->mutex);
    for (PeerMonitor* each : instance->all) each->leave();
  });
  static_cast<void>(registered);
  if (!instance || instance->process_id != getpid()) instance = new PeerMonitors;
  return *instance;
}

}  // namespace

PeerMonitor::Loss PeerMonitor::Loss::of(const Message& message) {
  return {static_cast<Fate>(message.detail % (1 << kFateBits)), message.token, message.value,
          message.detail >> kFateBits};
}

Message PeerMonitor::Loss::as(uint32_t kind) const {
  return {kind, static_cast<uint32_t>(fate) | dropped << kFateBits, rank, exchanges};
}

PeerMonitor::PeerMonitor(uint64_t secret, int rank, int size, std::optional<Seconds> timeout)
    : rank_(rank), size_(size), process_id_(getpid()) {
  {
    const std::lock_guard lock(mutex_);  // Its thread may have news at once.
    lines_ = std::make_unique<HeartbeatLinks>(secret, rank, timeout,
                                              static_cast<HeartbeatLinks::Listener&>(*this));
  }
  const std::lock_guard lock(peer_monitors().mutex);
  peer_monitors().all.insert(this);
}

PeerMonitor::~PeerMonitor() {
  if (getpid() != process_id_) return;
  {
    const std::lock_guard lock(peer_monitors().mutex);
    peer_monitors().all.erase(this);
  }
  leave();
}

std::vector<int> PeerMonitor::neighbours() const {
  std::vector<int> ranks;
  for (int distance = 1; distance < size_; distance *= 2) {
    ranks.push_back((rank_ + distance) % size_);
  }
  return ranks;
}

void PeerMonitor::leave() {
  if (getpid() != process_id_) return;
  std::unique_lock lock(mutex_);
  if (std::exchange(has_left_, true)) return;
  const auto dropped = static_cast<uint32_t>(std::min(rank_status()->dropped(), kMostDropped));
  const Loss own{Fate::left, static_cast<uint64_t>(rank_), exchanges_, dropped};
  lock.unlock();
  lines_->tell(own.as(kGoodbye));
  lines_->close();
}

void PeerMonitor::begin_exchange() {
  std::unique_lock lock(mutex_);
  ++exchanges_;
  if (!loss_) return;
  lock.unlock();
  on_tick({});
}

std::string PeerMonitor::blame() {
  std::unique_lock lock(mutex_);
  learned_.wait_for(lock, kNewsDelay, [&] { return loss_ || has_left_; });
  const bool is_own = loss_ && loss_->rank == static_cast<uint64_t>(rank_);
  return loss_ && !(is_own && loss_->fate == Fate::failed) ? describe(*loss_) : "";
}

std::string PeerMonitor::advice() {
  const std::lock_guard lock(mutex_);
  const uint64_t own = rank_status()->dropped();
  if (!loss_ || loss_->dropped <= own) return AbortSignal::advice();
  const uint64_t more = loss_->dropped - own;
  return " Rank " + std::to_string(loss_->rank) + " has probably run ahead: it had " +
         std::to_string(more) + (more == 1 ? " more forward" : " more forwards") +
         " than this rank that no backward followed, as when a batch is skipped or the loss is a "
         "constant." +
         AbortSignal::advice();
}

void PeerMonitor::give_up() {
  std::unique_lock lock(mutex_);
  const Loss own{Fate::failed, static_cast<uint64_t>(rank_), 0}, first = loss_.value_or(own);
  lock.unlock();
  learn({std::max(first.fate, Fate::failed), first.rank, 0, first.dropped});
  trip(describe(first));
}

void PeerMonitor::on_loss(uint64_t rank, HeartbeatLinks::Cause cause) {
  if (cause == HeartbeatLinks::Cause::refused) return;  // It may only be out of this rank's reach.
  if (const std::lock_guard lock(mutex_); departed_.contains(rank)) return;
  learn({cause == HeartbeatLinks::Cause::silent ? Fate::silent : Fate::died, rank, 0});
}

void PeerMonitor::on_message(const Message& message) {
  if (message.kind == kGoodbye) {
    const std::lock_guard lock(mutex_);
    departed_.insert(message.token);
  }
  learn(Loss::of(message));
}

void PeerMonitor::learn(const Loss& loss) {
  std::unique_lock lock(mutex_);
  const auto gravity = [](const Loss& each) {
    return std::pair(std::min(each.fate, Fate::silent), ~each.exchanges);
  };
  if (loss_ && gravity(loss) <= gravity(*loss_)) return;
  loss_ = loss;
  learned_.notify_all();
  lock.unlock();
  lines_->tell(loss.as(kLoss));
}

bool PeerMonitor::on_tick(Seconds passed) {
  std::unique_lock lock(mutex_);
  if (!loss_ || is_tripped()) return false;
  const bool is_orderly = loss_->fate == Fate::left;
  if (!is_orderly) since_loss_ += passed;
  if (is_orderly ? exchanges_ <= loss_->exchanges : since_loss_ < kGrace) return !is_orderly;
  const std::string reason = describe(*loss_);
  lock.unlock();
  trip(reason);
  return false;
}

std::string PeerMonitor::describe(const Loss& loss) const {
  const std::string who = "Rank " + std::to_string(loss.rank);
  switch (loss.fate) {
    case Fate::died:
      return who + " has died, or ended before this round.";
    case Fate::silent:
      return who + " is frozen or cut off: no heartbeat has come within peer_timeout.";
    default:
      return who + " has left the group: it has ended, met an error, or deleted its wrapper.";
  }
}

}  // namespace bucketred::monitor
