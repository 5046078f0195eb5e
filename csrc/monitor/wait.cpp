#include "monitor/wait.h"

#include <dlfcn.h>
#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <optional>
#include <utility>

namespace bucketred::monitor {
namespace interrupts {
namespace {

using Handler = void (*)(int);

Interpreter python;
std::atomic<Handler> pythons_handler = nullptr;
std::atomic<pthread_t> pythons_thread = {};
std::atomic<Clock::time_point> first_signal = {};  // Since the watchdog last looked, or zero.

// Never destroyed: that would need the interpreter.
std::exception_ptr& raised = *new std::exception_ptr;

bool is_main_thread() { return pthread_equal(pthread_self(), pythons_thread); }

void on_signal(int number) {
  pythons_handler.load()(number);
  Clock::time_point none;
  first_signal.compare_exchange_strong(none, Clock::now());
}

// Another library's may pass the signal on to ours, which would then call it again.
bool is_pythons(Handler handler) {
  if (handler == SIG_DFL || handler == SIG_IGN) return false;
  if (const Handler known = pythons_handler) return handler == known;
  static Handler refused = nullptr;
  Dl_info its, own;
  return std::exchange(refused, handler) != handler &&
         dladdr(reinterpret_cast<void*>(handler), &its) && dladdr(python.code, &own) &&
         its.dli_fbase == own.dli_fbase;
}

}  // namespace

void set_interpreter(Interpreter interpreter) { python = interpreter; }

bool install_handler(pthread_t main_thread) {
  pythons_thread = main_thread;
  struct sigaction found, replaced;
  if (sigaction(SIGINT, nullptr, &found) != 0 || (found.sa_flags & SA_SIGINFO) ||
      found.sa_handler == on_signal || !is_pythons(found.sa_handler)) {
    return false;
  }
  pythons_handler = std::exchange(found.sa_handler, on_signal);
  if (sigaction(SIGINT, &found, &replaced) != 0) return false;
  if (replaced.sa_handler != pythons_handler) sigaction(SIGINT, &replaced, nullptr);
  return true;
}

bool run_handlers() {
  if (!is_main_thread()) return false;
  try {
    python.run_handlers();
  } catch (const std::exception&) {
    raised = std::current_exception();
  }
  return raised != nullptr;
}

void rethrow() {
  if (is_main_thread() && raised) std::rethrow_exception(std::exchange(raised, nullptr));
}

}  // namespace interrupts

// The waits of this process. Only the watchdog's thread calls `check_signals`.
class WaitRegistry {
 public:
  using AbortSignals = std::vector<std::shared_ptr<AbortSignal>>;

  std::mutex mutex;
  std::vector<Wait*> waits;
  std::condition_variable woken;
  bool is_woken = false;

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
    const Clock::time_point noted = interrupts::first_signal.exchange({});
    const auto came = noted == Clock::time_point() ? std::nullopt : std::optional(noted);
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

 private:
  // When a SIGINT came that has yet to wake the main thread, or to be reported for all waits.
  std::optional<Clock::time_point> pending_for_main_, pending_for_others_;
  Clock::time_point latest_;  // The last SIGINT. Waits that have begun since are left alone.
};

// Never destroyed: threads may wait beyond static destructors. A forked child starts afresh.
static WaitRegistry* registry = [] {
  pthread_atfork(nullptr, nullptr, [] { registry = new WaitRegistry; });
  return new WaitRegistry;
}();

Wait::Wait(std::shared_ptr<AbortSignal> abort_signal, std::function<void()> wake)
    : abort_signal_(std::move(abort_signal)), wake_(std::move(wake)) {
  const std::lock_guard lock(registry->mutex);
  registry->waits.push_back(this);
}

Wait::~Wait() {
  const std::lock_guard lock(registry->mutex);
  std::erase(registry->waits, this);
}

void Wait::run_signal_handler() {
  using namespace interrupts;
  if (!is_woken_.exchange(false) || !is_main_thread()) return;
  if (python.has_default_handler() && run_handlers()) abort_signal_->interrupt();
}

std::vector<std::shared_ptr<AbortSignal>> watchdog_sleep(Seconds timeout, pthread_t main_thread) {
  constexpr Seconds kPollInterval(0.1);
  const Clock::time_point began = Clock::now();
  for (;;) {
    const bool was_uninstalled = interrupts::install_handler(main_thread);
    std::unique_lock lock(registry->mutex);
    auto overdue = registry->check_signals(main_thread, was_uninstalled);
    const Seconds left = timeout - (Clock::now() - began);
    if (!overdue.empty() || left.count() <= 0) return overdue;
    registry->woken.wait_for(lock, std::min(left, kPollInterval),
                             [] { return registry->is_woken; });
    if (std::exchange(registry->is_woken, false)) return {};
  }
}

void wake_watchdog() {
  const std::lock_guard lock(registry->mutex);
  registry->is_woken = true;
  registry->woken.notify_all();
}

void RankStatus::note_dropped(uint64_t forwards, bool is_a_step) {
  dropped_ += forwards;
  if (!is_a_step) return;
  skipped_before_ = rounds_ + 1;
  wake_watchdog();
}

RankStatus::Snapshot RankStatus::snapshot() const {
  const auto ms = [](Clock::duration time) -> int64_t {
    return time / std::chrono::milliseconds(1);
  };
  Clock::duration longest_here = {}, longest_elsewhere = {};
  std::unique_lock lock(registry->mutex);
  const Clock::time_point now = Clock::now();
  for (const Wait* wait : registry->waits) {
    const bool is_here = wait->abort_signal_->rank_status().get() == this;
    Clock::duration& longest = is_here ? longest_here : longest_elsewhere;
    longest = std::max(longest, now - wait->since_);
  }
  lock.unlock();
  Activity activity = activity_;
  const bool is_unfinished = activity == Activity::after_hook && longest_here.count() > 0;
  if (is_unfinished) activity = Activity::after_backward;
  if (activity == Activity::after_hook) activity = Activity::outside;
  return {.activity = activity,
          .rounds = rounds_ - is_unfinished,
          .buckets = buckets_,
          .skipped_before = skipped_before_,
          .dropped = dropped_,  // Read after the rounds, so that it covers them.
          .activity_ms = ms(Clock::now() - since_.load()),
          .wait_ms = ms(longest_here),
          .other_wait_ms = ms(longest_elsewhere)};
}

}  // namespace bucketred::monitor
