#include "comm/shm/peers.h"

#include <c10/util/ScopeExit.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <utility>

#include "core/error.h"
#include "monitor/wait.h"

namespace bucketred::shm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSpin = 2us;

// Longer than a sleeper takes to wake. Or two ranks would each sleep while the other
// wakes, in every collective.
constexpr auto kYield = 300us;

constexpr auto kPollInterval = 100ms;
constexpr int kCauseBits = 2;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

struct Peers::Shared {
  std::atomic<uint32_t> futex;
  std::atomic<uint32_t> sleepers;

  // The first rank to be lost, and how. The others leave because of it, so all name that one.
  alignas(64) std::atomic<uint32_t> loss;
  std::atomic<bool> is_corrupt;
};

Peers::Peers(Segment& segment, std::chrono::milliseconds timeout,
             std::shared_ptr<AbortSignal> abort_signal)
    : segment_(segment),
      shared_(*reinterpret_cast<Shared*>(segment.control(Segment::Control::peers, sizeof(Shared)))),
      timeout_(timeout),
      abort_signal_(std::move(abort_signal)),
      hook_(*abort_signal_, [this] { wake_all(); }) {}

void Peers::await(const std::function<Progress()>& step,
                  const std::function<bool(int)>& is_awaited) {
  bool is_idle = false;
  Clock::time_point idle_since, checked;
  std::optional<monitor::Wait> wait;
  for (Progress progress = step(); progress != Progress::done;) {
    if (progress == Progress::some) {
      is_idle = false;
      wait.reset();
      progress = step();
      continue;
    }
    const Clock::time_point now = Clock::now();
    if (!std::exchange(is_idle, true)) idle_since = checked = now;
    const auto idle = now - idle_since;
    if (idle < kYield) {
      idle < kSpin ? relax() : void(sched_yield());
      progress = step();
      continue;
    }
    if (!wait) wait.emplace(abort_signal_, [this] { wake_all(); });
    wait->run_signal_handler();
    abort_signal_->check_not_interrupted();
    if (now - checked >= kPollInterval) {
      checked = now;
      for (int rank = 0; rank < segment_.size(); ++rank) {
        if (!segment_.is_present(rank)) blame(Cause::died, rank);
      }
    }
    // A rank may end as soon as it has done its part, so look once more.
    if (shared_.loss != 0 || abort_signal_->is_aborted()) {
      if ((progress = step()) != Progress::none) continue;
      throw Error(Error::Kind::peer_lost, explain());
    }
    if (std::chrono::duration_cast<std::chrono::milliseconds>(idle) >= timeout_) {
      int late = 0;
      while (late < segment_.size() && !is_awaited(late)) ++late;
      shared_.is_corrupt = true;
      blame(Cause::late, late);
      break;
    }
    progress = sleep(step);
  }
  if (shared_.is_corrupt) throw Error(Error::Kind::peer_lost, explain());
}

Peers::Progress Peers::sleep(const std::function<Progress()>& step) {
  const uint32_t seen = shared_.futex;
  ++shared_.sleepers;
  {
    const auto woken = c10::make_scope_exit([&] { --shared_.sleepers; });
    if (const Progress progress = step(); progress != Progress::none) return progress;
    const timespec interval{0, std::chrono::nanoseconds(kPollInterval).count()};
    if (shared_.loss == 0 && !abort_signal_->is_aborted()) {
      syscall(SYS_futex, &shared_.futex, FUTEX_WAIT, seen, &interval, nullptr, 0);
    }
  }
  return step();
}

void Peers::wake_all() {
  if (shared_.sleepers == 0) return;
  ++shared_.futex;
  syscall(SYS_futex, &shared_.futex, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Peers::leave(bool is_midway) {
  blame(Cause::left, segment_.rank());
  if (is_midway) shared_.is_corrupt = true;
}

void Peers::blame(Cause cause, int rank) {
  uint32_t none = 0;
  shared_.loss.compare_exchange_strong(
      none, static_cast<uint32_t>(rank) << kCauseBits | static_cast<uint32_t>(cause));
  wake_all();
}

std::string Peers::explain() const {
  const uint32_t loss = shared_.loss;
  const auto rank = static_cast<int>(loss >> kCauseBits);
  const std::string who = rank < segment_.size() ? "Rank " + std::to_string(rank) : "A rank";
  const auto cause = static_cast<Cause>(loss & ((1 << kCauseBits) - 1));
  // A rank that leaves may only have been the first to hear of another.
  const std::string first = loss == 0 || cause == Cause::left ? abort_signal_->describe_loss() : "";
  const std::string advice = abort_signal_->advice();
  if (!first.empty()) return first + advice;
  if (cause == Cause::died) return who + " has died, or ended before this round." + advice;
  if (cause == Cause::left) {
    return who + " has left the group: it has ended, met an error, or deleted its wrapper." +
           advice;
  }
  return who + " did not reach this round before the process group's timeout." + advice;
}

}  // namespace bucketred::shm
