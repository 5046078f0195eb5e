#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace bucketred::monitor {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// What this rank is doing, as far as one group can tell. The peer monitor's thread gives it to any
// rank that asks, so it needs neither the GIL nor the group's lock. Any thread may use it.
// The methods that read the waits or wake the watchdog are in wait.cpp.
class RankStatus {
 public:
  enum class Activity : uint64_t {
    outside,
    forward,
    after_forward,
    after_hook,  // Of a stock DDP. Its round is counted, and is over unless the rank still waits.
    backward,    // From here on, the group is busy.
    after_backward,
    round,     // In reduce(), abort_step() or join().
    assembly,  // At a sharded step or a checkpoint.
    boundary,  // Between two steps of steps().
    call,      // In any other collective call.
    comm_hook,
  };

  // It travels between ranks as it lies in memory.
  struct Snapshot {
    Activity activity;  // Never after_hook.
    uint64_t rounds, buckets, skipped_before, dropped;
    int64_t activity_ms;             // Since the activity began.
    int64_t wait_ms, other_wait_ms;  // The longest Wait under way in this group, and in any other.

    bool is_in_round() const {
      return activity >= Activity::backward && activity <= Activity::round;
    }
  };

  Snapshot snapshot() const;

  void enter(Activity activity) {
    activity_ = activity;
    since_ = Clock::now();
  }

  bool is_busy() const { return activity_ >= Activity::backward; }

  void become_idle() {
    buckets_ = 0;
    enter(Activity::outside);
  }

  // A forward that backward repeats, for activation checkpointing, leaves the activity as it is.
  void begin_forward() {
    if (!is_busy()) enter(Activity::forward);
  }

  void end_forward(bool has_gradients) {
    if (!is_busy()) enter(has_gradients ? Activity::after_forward : Activity::outside);
  }

  void note_bucket() { buckets_.fetch_add(1, std::memory_order_relaxed); }
  void note_round() { ++rounds_; }

  // A stock DDP shows its comm hook nothing but buckets.
  void note_hooked_bucket(bool is_first, bool is_last) {
    if (is_first) buckets_ = 0;
    if (is_last) note_round();
    enter(is_last ? Activity::after_hook : Activity::backward);
  }

  // Counts training forwards that no backward followed, ahead of `note_round`. If they amount to a
  // skipped step, the stall inspector is woken to compare with the other ranks.
  void note_dropped(uint64_t forwards, bool is_a_step);
  uint64_t dropped() const { return dropped_; }

 private:
  std::atomic<Activity> activity_ = Activity::outside;
  std::atomic<Clock::time_point> since_ = Clock::now();
  std::atomic<uint64_t> rounds_ = 0, buckets_ = 0, dropped_ = 0;
  std::atomic<uint64_t> skipped_before_ = 0;  // The last round before which it skipped a step.
};

}  // namespace bucketred::monitor
