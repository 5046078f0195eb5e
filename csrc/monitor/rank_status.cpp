#include "monitor/rank_status.h"

#include "monitor/wait.h"

namespace bucketred::monitor {
namespace {

const char* words_for(RankStatus::Place place) {
  using enum RankStatus::Place;
  switch (place) {
    case forward:
      return "in forward";
    case after_forward:
      return "between forward and backward";
    case backward:
      return "in backward";
    case after_backward:
      return "at the end of backward";
    case round:
      return "in reduce(), abort_step() or join()";
    case assembly:
      return "at a sharded step or a checkpoint";
    case boundary:
      return "between two steps of steps()";
    case call:
      return "in a collective call (wrapping, a sharded step or a checkpoint)";
    case comm_hook:
      return "in the comm hook";
    default:
      return "outside forward and backward";
  }
}

}  // namespace

void RankStatus::go(Place place) {
  place_ = place;
  since_ = Clock::now();
}

void RankStatus::begin_forward() {
  if (!is_at_work()) go(Place::forward);
}

void RankStatus::end_forward(bool has_gradients) {
  if (!is_at_work()) go(has_gradients ? Place::after_forward : Place::outside);
}

void RankStatus::come_to_rest() {
  buckets_ = 0;
  go(Place::outside);
}

void RankStatus::note_hooked_bucket(bool is_first, bool is_last) {
  if (is_first) buckets_ = 0;
  if (is_last) note_round();
  go(is_last ? Place::after_hook : Place::backward);
}

void RankStatus::note_dropped(uint64_t forwards, bool is_a_step) {
  dropped_ += forwards;
  if (!is_a_step) return;
  skipped_before_ = rounds_ + 1;
  wake_watch();
}

std::string RankStatus::tell() const {
  const Wait::Longest longest = Wait::longest(*this);
  Place place = place_;
  const bool is_early = place == Place::after_hook && longest.here.count() > 0;
  if (is_early) place = Place::after_backward;
  std::string text = std::string("{\"place\":\"") + words_for(place) + '"';
  const auto add = [&](const char* name, int64_t value) {
    text.append(",\"").append(name).append("\":").append(std::to_string(value));
  };
  const auto add_time = [&](const char* name, Clock::duration time) {
    add(name, std::chrono::duration_cast<std::chrono::milliseconds>(time).count());
  };
  add("is_in_round", place >= Place::backward && place <= Place::round);
  add("rounds", rounds_ - is_early);
  add("buckets", buckets_);
  add("skipped_before", skipped_before_);
  add("dropped", dropped_);  // After those, so that it covers the rounds that they name.
  add_time("stay_ms", Clock::now() - since_.load());
  add_time("wait_ms", longest.here);
  add_time("other_wait_ms", longest.elsewhere);
  return text + '}';
}

}  // namespace bucketred::monitor
