#include "monitor/rank_status.h"

#include "monitor/wait.h"

namespace bucketred::monitor {

void RankStatus::go(Phase phase) {
  phase_ = phase;
  since_ = Clock::now();
}

void RankStatus::begin_forward() {
  if (!is_at_work()) go(Phase::forward);
}

void RankStatus::end_forward(bool has_gradients) {
  if (!is_at_work()) go(has_gradients ? Phase::after_forward : Phase::outside);
}

void RankStatus::come_to_rest() {
  buckets_ = 0;
  go(Phase::outside);
}

void RankStatus::note_hooked_bucket(bool is_first, bool is_last) {
  if (is_first) buckets_ = 0;
  if (is_last) note_round();
  go(is_last ? Phase::after_hook : Phase::backward);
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
  Phase phase = phase_;
  const bool is_unfinished = phase == Phase::after_hook && longest.here.count() > 0;
  if (phase == Phase::after_hook) phase = is_unfinished ? Phase::after_backward : Phase::outside;
  return {.phase = phase,
          .rounds = rounds_ - is_unfinished,
          .buckets = buckets_,
          .skipped_before = skipped_before_,
          .dropped = dropped_,  // Read after the rounds, so that it covers them.
          .phase_ms = ms(Clock::now() - since_.load()),
          .wait_ms = ms(longest.here),
          .other_wait_ms = ms(longest.elsewhere)};
}

}  // namespace bucketred::monitor
