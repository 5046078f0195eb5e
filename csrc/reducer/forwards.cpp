#include "reducer/forwards.h"

#include <algorithm>

namespace bucketred {

void Forwards::begin(uint64_t first_node, bool expects_round) {
  constexpr size_t kMost = 4096;
  // Numbers that go back are another thread's, and say nothing of the order.
  if (forwards_.size() == kMost ||
      (!forwards_.empty() && first_node < forwards_.back().first_node)) {
    forwards_.clear();
  }
  forwards_.push_back({first_node, expects_round});
}

void Forwards::reach(uint64_t node) {
  const auto next = std::ranges::upper_bound(forwards_, node, {}, &Forward::first_node);
  if (next != forwards_.begin()) std::prev(next)->is_reached = true;
}

Forwards::Dropped Forwards::end_round() {
  constexpr uint64_t kHabit = 2;
  uint64_t used = 0, dropped = 0, unreached = 0;
  for (const Forward& forward : forwards_) {
    (forward.is_reached ? used : unreached) += forward.expects_round;
    if (forward.is_reached) dropped = unreached;
  }
  forwards_.clear();
  const bool is_a_step =
      dropped > 0 && dropped == std::max<uint64_t>(used, 1) && clean_rounds_ >= kHabit;
  clean_rounds_ = dropped > 0 ? 0 : clean_rounds_ + 1;
  return {dropped, is_a_step};
}

}  // namespace bucketred
