#include "monitor/abort_on_loss.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace bucketred::monitor {
namespace {

// The cause and the count of dropped forwards share a message's detail.
constexpr int kCauseBits = 8;
constexpr uint64_t kMostDropped = UINT32_MAX >> kCauseBits;

// For the others to finish what a dead rank had finished.
constexpr Seconds kGrace(0.4);

// For the report of a loss to catch up with the back end's error.
constexpr Seconds kReportDelay(0.25);

struct LiveRules {
  std::mutex mutex;
  std::set<AbortOnLoss*> all;
  const int process_id = getpid();
};

// Python frees few wrappers when it exits, and its own exit handlers may still run rounds. So the
// goodbyes are said from C's.
LiveRules& live_rules() {
  static LiveRules* instance = nullptr;  // Set under the GIL, as the first rule is made.
  [[maybe_unused]] static const int registered = std::atexit(AbortOnLoss::leave_all);
  if (!instance || instance->process_id != getpid()) instance = new LiveRules;
  return *instance;
}

}  // namespace

Message AbortOnLoss::Loss::encode(Message::Kind kind) const {
  return {kind, static_cast<uint32_t>(cause) | dropped << kCauseBits, rank, exchanges};
}

std::string AbortOnLoss::Loss::describe() const {
  const std::string who = "Rank " + std::to_string(rank);
  switch (cause) {
    case Cause::died:
      return who + " has died, or ended before this round.";
    case Cause::silent:
      return who + " is frozen or cut off: no heartbeat has come within peer_timeout.";
    default:
      return who + " has left the group: it has ended, met an error, or deleted its wrapper.";
  }
}

AbortOnLoss::AbortOnLoss(std::shared_ptr<PeerMonitor> monitor)
    : AbortSignal(monitor->rank_status()),
      monitor_(std::move(monitor)),
      rank_(monitor_->token()),
      process_id_(getpid()) {
  monitor_->set_handler([this](const PeerMonitor::Events& events, Seconds elapsed) {
    for (const Message& event : events) handle(event);
    return abort_if_due(elapsed);
  });
  const std::lock_guard lock(live_rules().mutex);
  live_rules().all.insert(this);
}

AbortOnLoss::~AbortOnLoss() {
  if (getpid() != process_id_) return;
  {
    const std::lock_guard lock(live_rules().mutex);
    live_rules().all.erase(this);
  }
  leave();
}

void AbortOnLoss::watch(const std::vector<std::string>& addresses) {
  std::map<uint64_t, std::string> watched;
  for (size_t distance = 1; distance < addresses.size(); distance *= 2) {
    const uint64_t rank = (rank_ + distance) % addresses.size();
    watched[rank] = addresses[rank];
  }
  monitor_->watch(watched);
}

void AbortOnLoss::leave() {
  if (getpid() != process_id_) return;
  std::unique_lock lock(mutex_);
  if (std::exchange(has_left_, true)) return;
  const auto dropped = static_cast<uint32_t>(std::min(rank_status()->dropped(), kMostDropped));
  const Loss own{Cause::left, rank_, exchanges_, dropped};
  lock.unlock();
  monitor_->broadcast(own.encode(Message::Kind::goodbye));
  monitor_->close();
}

void AbortOnLoss::leave_all() {
  const std::lock_guard lock(live_rules().mutex);
  for (AbortOnLoss* each : live_rules().all) each->leave();
}

void AbortOnLoss::begin_exchange() {
  std::unique_lock lock(mutex_);
  ++exchanges_;
  if (!loss_) return;
  lock.unlock();
  abort_if_due({});
}

std::string AbortOnLoss::describe_loss() {
  std::unique_lock lock(mutex_);
  recorded_.wait_for(lock, kReportDelay, [&] { return loss_ || has_left_; });
  if (!loss_ || (loss_->rank == rank_ && loss_->cause == Cause::failed)) return "";
  return loss_->describe();
}

std::string AbortOnLoss::advice() {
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

void AbortOnLoss::give_up() {
  std::unique_lock lock(mutex_);
  const Loss first = loss_.value_or(Loss{Cause::failed, rank_});
  lock.unlock();
  record({std::max(first.cause, Cause::failed), first.rank, 0, first.dropped});
  abort(first.describe());
}

void AbortOnLoss::handle(const Message& event) {
  using enum Message::Kind;
  if (event.kind == goodbye) departed_.insert(event.token);
  if (event.kind == goodbye || event.kind == loss_report) {
    const auto cause = static_cast<Cause>(event.detail % (1 << kCauseBits));
    return record({cause, event.token, event.value, event.detail >> kCauseBits});
  }
  // A peer that has refused may only be out of this rank's reach.
  if (event.kind == peer_refused || departed_.contains(event.token)) return;
  record({event.kind == peer_silent ? Cause::silent : Cause::died, event.token});
}

void AbortOnLoss::record(const Loss& loss) {
  std::unique_lock lock(mutex_);
  // Silence and death count alike. Of two orderly departures, the earlier is worse.
  const auto severity = [](const Loss& each) {
    return std::pair(std::min(each.cause, Cause::silent), ~each.exchanges);
  };
  if (loss_ && severity(loss) <= severity(*loss_)) return;
  loss_ = loss;
  recorded_.notify_all();
  lock.unlock();
  monitor_->broadcast(loss.encode(Message::Kind::loss_report));
}

bool AbortOnLoss::abort_if_due(Seconds elapsed) {
  std::unique_lock lock(mutex_);
  if (!loss_ || is_aborted()) return false;
  const bool is_orderly = loss_->cause == Cause::left;
  if (!is_orderly) since_loss_ += elapsed;
  if (is_orderly ? exchanges_ <= loss_->exchanges : since_loss_ < kGrace) return !is_orderly;
  const std::string reason = loss_->describe();
  lock.unlock();
  abort(reason);
  return false;
}

}  // namespace bucketred::monitor
