#include "monitor/wait.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "monitor/interrupts.h"

namespace bucketred::monitor {

// The waits of this process.
class Watchdog {
 public:
  using Clock = Wait::Clock;
  using AbortSignals = std::vector<std::shared_ptr<AbortSignal>>;

  // Never destroyed: threads may wait beyond static destructors. A forked child starts afresh.
  static Watchdog& instance() {
    static Watchdog* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new Watchdog; });
      return new Watchdog;
    }();
    return *current;
  }

  AbortSignals keep(std::chrono::duration<double> patience, pthread_t main_thread) {
    const Clock::time_point began = Clock::now();
    for (;;) {
      const bool was_deaf = interrupts::listen(main_thread);
      std::unique_lock lock(mutex);
      AbortSignals struck = look(main_thread, was_deaf);
      const std::chrono::duration<double> left = patience - (Clock::now() - began);
      if (!struck.empty() || left.count() <= 0) return struck;
      if (bell.wait_for(lock, std::min(left, kGlance), [&] { return is_rung; })) {
        is_rung = false;
        return {};
      }
    }
  }

  std::mutex mutex;
  std::vector<Wait*> waits;
  std::condition_variable bell;
  bool is_rung = false;

 private:
  static constexpr std::chrono::duration<double> kGlance{0.1};

  // A round that ends within this time of Ctrl-C leaves the group whole, for a last checkpoint.
  static constexpr std::chrono::milliseconds kRespite{400};

  AbortSignals look(pthread_t main_thread, bool was_deaf) {
    const Clock::time_point now = Clock::now();
    const auto found = std::find_if(waits.rbegin(), waits.rend(), [&](const Wait* wait) {
      return wait->wake_ && pthread_equal(wait->thread_, main_thread);
    });
    Wait* const of_main = found == waits.rend() ? nullptr : *found;

    // Of several signals the first counts, or an impatient user would put the end off.
    std::optional<Clock::time_point> came = interrupts::take();
    if (!unheeded_) unheeded_ = was_deaf && of_main ? now : came;
    if (!unjudged_) unjudged_ = came;
    latest_ = came.value_or(latest_);

    if (of_main && unheeded_ && now >= std::max(*unheeded_, of_main->since_) + kRespite) {
      unheeded_.reset();
      of_main->is_woken_ = true;
      of_main->wake_();
    }
    AbortSignals struck;
    // The main thread has the first go, so that its caller sees no PeerLost.
    if (!unjudged_ || now < *unjudged_ + (of_main ? 2 : 1) * kRespite) return struck;
    for (const Wait* wait : waits) {
      if (wait->since_ <= latest_) struck.push_back(wait->abort_signal_);
    }
    unjudged_.reset();
    return struck;
  }

  // When a signal came that the main thread has not been woken for, and likewise for other threads.
  std::optional<Clock::time_point> unheeded_, unjudged_;
  Clock::time_point latest_;  // The waits that have begun since are left alone.
};

Wait::Wait(std::shared_ptr<AbortSignal> abort_signal, std::function<void()> wake)
    : abort_signal_(std::move(abort_signal)), wake_(std::move(wake)) {
  Watchdog& watchdog = Watchdog::instance();
  const std::lock_guard lock(watchdog.mutex);
  watchdog.waits.push_back(this);
}

Wait::~Wait() {
  Watchdog& watchdog = Watchdog::instance();
  const std::lock_guard lock(watchdog.mutex);
  std::erase(watchdog.waits, this);
}

void Wait::heed() {
  if (is_woken_.exchange(false) && interrupts::run_default_handler()) abort_signal_->interrupt();
}

Wait::Longest Wait::longest(const RankStatus& rank_status) {
  Watchdog& watchdog = Watchdog::instance();
  const std::lock_guard lock(watchdog.mutex);
  const Clock::time_point now = Clock::now();
  Longest longest;
  for (const Wait* wait : watchdog.waits) {
    const bool is_here = wait->abort_signal_->rank_status().get() == &rank_status;
    Clock::duration& most = is_here ? longest.here : longest.elsewhere;
    most = std::max(most, now - wait->since_);
  }
  return longest;
}

std::vector<std::shared_ptr<AbortSignal>> keep_watch(std::chrono::duration<double> patience,
                                                     pthread_t main_thread) {
  return Watchdog::instance().keep(patience, main_thread);
}

void wake_watch() {
  Watchdog& watchdog = Watchdog::instance();
  const std::lock_guard lock(watchdog.mutex);
  watchdog.is_rung = true;
  watchdog.bell.notify_all();
}

}  // namespace bucketred::monitor
