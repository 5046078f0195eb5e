#include "monitor/wait.h"

#include <algorithm>
#include <condition_variable>
#include <optional>
#include <utility>

#include "monitor/interrupts.h"

namespace bucketred::monitor {

// The waits of this process. Only the watchdog's thread calls `sleep`.
class WaitRegistry {
 public:
  using AbortSignals = std::vector<std::shared_ptr<AbortSignal>>;

  // Never destroyed: threads may wait beyond static destructors. A forked child starts afresh.
  static WaitRegistry& instance() {
    static WaitRegistry* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new WaitRegistry; });
      return new WaitRegistry;
    }();
    return *current;
  }

  AbortSignals sleep(Seconds timeout, pthread_t main_thread) {
    const Clock::time_point began = Clock::now();
    for (;;) {
      const bool was_uninstalled = interrupts::install_handler(main_thread);
      std::unique_lock lock(mutex);
      AbortSignals overdue = check_signals(main_thread, was_uninstalled);
      const Seconds left = timeout - (Clock::now() - began);
      if (!overdue.empty() || left.count() <= 0) return overdue;
      if (wakeup.wait_for(lock, std::min(left, kPollInterval), [&] { return is_woken; })) {
        is_woken = false;
        return {};
      }
    }
  }

  std::mutex mutex;
  std::vector<Wait*> waits;
  std::condition_variable wakeup;
  bool is_woken = false;

 private:
  static constexpr Seconds kPollInterval{0.1};

  // A round that ends within this time of Ctrl-C leaves the group whole, for a last checkpoint.
  static constexpr std::chrono::milliseconds kInterruptGrace{400};

  AbortSignals check_signals(pthread_t main_thread, bool was_uninstalled) {
    const Clock::time_point now = Clock::now();
    const auto found = std::find_if(waits.rbegin(), waits.rend(), [&](const Wait* wait) {
      return wait->wake_ && pthread_equal(wait->thread_, main_thread);
    });
    Wait* const of_main = found == waits.rend() ? nullptr : *found;

    // Of several signals the first counts, or pressing Ctrl-C again would put the end off. One may
    // have been missed while our handler was not installed.
    std::optional<Clock::time_point> came = interrupts::take_signal();
    if (!pending_for_main_) pending_for_main_ = was_uninstalled && of_main ? now : came;
    if (!pending_for_others_) pending_for_others_ = came;
    latest_ = came.value_or(latest_);

    if (of_main && pending_for_main_ &&
        now >= std::max(*pending_for_main_, of_main->since_) + kInterruptGrace) {
      pending_for_main_.reset();
      of_main->is_woken_ = true;
      of_main->wake_();
    }
    AbortSignals overdue;
    // The main thread is woken first, so that its caller sees no PeerLost.
    const auto grace = (of_main ? 2 : 1) * kInterruptGrace;
    if (!pending_for_others_ || now < *pending_for_others_ + grace) return overdue;
    for (const Wait* wait : waits) {
      if (wait->since_ <= latest_) overdue.push_back(wait->abort_signal_);
    }
    pending_for_others_.reset();
    return overdue;
  }

  // When a SIGINT came that has yet to wake the main thread, or to be reported for all waits.
  std::optional<Clock::time_point> pending_for_main_, pending_for_others_;
  Clock::time_point latest_;  // The last SIGINT. Waits that have begun since are left alone.
};

Wait::Wait(std::shared_ptr<AbortSignal> abort_signal, std::function<void()> wake)
    : abort_signal_(std::move(abort_signal)), wake_(std::move(wake)) {
  WaitRegistry& registry = WaitRegistry::instance();
  const std::lock_guard lock(registry.mutex);
  registry.waits.push_back(this);
}

Wait::~Wait() {
  WaitRegistry& registry = WaitRegistry::instance();
  const std::lock_guard lock(registry.mutex);
  std::erase(registry.waits, this);
}

void Wait::run_signal_handler() {
  if (is_woken_.exchange(false) && interrupts::run_default_handler()) abort_signal_->interrupt();
}

Wait::Longest Wait::longest(const RankStatus& rank_status) {
  WaitRegistry& registry = WaitRegistry::instance();
  const std::lock_guard lock(registry.mutex);
  const Clock::time_point now = Clock::now();
  Longest longest;
  for (const Wait* wait : registry.waits) {
    const bool is_here = wait->abort_signal_->rank_status().get() == &rank_status;
    Clock::duration& most = is_here ? longest.here : longest.elsewhere;
    most = std::max(most, now - wait->since_);
  }
  return longest;
}

std::vector<std::shared_ptr<AbortSignal>> watchdog_sleep(Seconds timeout, pthread_t main_thread) {
  return WaitRegistry::instance().sleep(timeout, main_thread);
}

void wake_watchdog() {
  WaitRegistry& registry = WaitRegistry::instance();
  const std::lock_guard lock(registry.mutex);
  registry.is_woken = true;
  registry.wakeup.notify_all();
}

}  // namespace bucketred::monitor
