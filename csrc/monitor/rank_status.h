#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

namespace bucketred::monitor {

// Where this rank is, as far as one group can tell. The thread of the lines tells it to any rank
// that has waited too long, so it needs neither the GIL nor the group's lock. Any thread may use
// it.
class RankStatus {
 public:
  enum class Place {
    outside,
    forward,
    after_forward,
    after_hook,  // Of a stock DDP. Its round is counted, and is over unless the rank still waits.
    backward,    // From here on, the group is at work.
    after_backward,
    round,
    assembly,
    boundary,
    call,
    comm_hook,
  };

  void go(Place place);
  bool is_at_work() const { return place_ >= Place::backward; }

  // A forward that backward repeats, for a checkpoint, is no move.
  void begin_forward();
  void end_forward(bool has_gradients);

  void note_bucket() { buckets_.fetch_add(1, std::memory_order_relaxed); }
  void note_round() { ++rounds_; }
  void come_to_rest();

  // A stock DDP shows its comm hook nothing but buckets.
  void note_hooked_bucket(bool is_first, bool is_last);

  // See Forwards. It comes before `note_round`.
  void note_dropped(uint64_t forwards, bool is_a_step);
  uint64_t dropped() const { return dropped_; }

  // In JSON, for bucketred._stalls.inquiry.
  std::string tell() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Place> place_ = Place::outside;
  std::atomic<Clock::time_point> since_ = Clock::now();
  std::atomic<uint64_t> rounds_ = 0, buckets_ = 0, dropped_ = 0;
  std::atomic<uint64_t> skipped_before_ = 0;  // The last round before which it dropped a step.
};

}  // namespace bucketred::monitor
