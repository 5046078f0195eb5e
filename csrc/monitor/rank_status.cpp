#include "monitor/rank_status.h"

#include "monitor/wait.h"

namespace bucketred::monitor {

void RankStatus::enter(Activity activity) {
  activity_ = activity;
  since_ = Clock::now();
}

void RankStatus::begin_forward() {
  if (!is_busy()) enter(Activity::forward);
}

void RankStatus::end_forward(bool has_gradients) {
  if (!is_busy()) enter(has_gradients ? Activity::after_forward : Activity::outside);
}

void RankStatus::become_idle() {
  buckets_ = 0;
  enter(Activity::outside);
}

void RankStatus::note_hooked_bucket(bool is_first, bool is_last) {
  if (is_first) buckets_ = 0;
  if (is_last) note_round();
  enter(is_last ? Activity::after_hook : Activity::backward);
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
  const Wait::Longest longest = Wait::longest(*this);
  Activity activity = activity_;
  const bool is_unfinished = activity == Activity::after_hook && longest.here.count() > 0;
  if (is_unfinished) activity = Activity::after_backward;
  if (activity == Activity::after_hook) activity = Activity::outside;
  return {.activity = activity,
          .rounds = rounds_ - is_unfinished,
          .buckets = buckets_,
          .skipped_before = skipped_before_,
          .dropped = dropped_,  // Read after the rounds, so that it covers them.
          .activity_ms = ms(Clock::now() - since_.load()),
          .wait_ms = ms(longest.here),
          .other_wait_ms = ms(longest.elsewhere)};
}

}  // namespace bucketred::monitor
