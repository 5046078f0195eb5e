#pragma once

#include <algorithm>

#include "reducer/group_state.h"

namespace bucketred {

// Finds the forwards that a rank has *dropped*, for its RankStatus. A rank that skips a batch after
// its forward, or swaps in a constant loss, drops one: no backward reaches it, and one reaches a
// later one. From then on it pairs each step with the others' step before. It is used under the
// group's lock.
class DroppedForwards final : public RoundObserver {
 public:
  explicit DroppedForwards(const GroupState& group) : group_(group) {}

  void on_forward(bool expects_round) override {
    constexpr size_t kMost = 4096;
    const uint64_t first_node = autograd::next_node_number();
    // Numbers that go back are another thread's, and say nothing of the order.
    if (forwards_.size() == kMost ||
        (!forwards_.empty() && first_node < forwards_.back().first_node)) {
      forwards_.clear();
    }
    forwards_.push_back({first_node, expects_round});
  }

  void on_output() override {
    const autograd::Node* node = autograd::current_node();
    if (!node) return;
    const auto next =
        std::ranges::upper_bound(forwards_, autograd::number_of(*node), {}, &Forward::first_node);
    if (next != forwards_.begin()) std::prev(next)->is_reached = true;
  }

  void on_round_end(const RoundRecord&) override {
    constexpr uint64_t kCleanRounds = 2;
    uint64_t used = 0, dropped = 0, unreached = 0;
    for (const Forward& forward : forwards_) {
      (forward.is_reached ? used : unreached) += forward.expects_round;
      if (forward.is_reached) dropped = unreached;
    }
    forwards_.clear();
    // A skipped step is as many as this round has used, on a rank whose last rounds dropped none.
    // Anything else may well be how the script works, or an evaluation.
    const bool is_a_step =
        dropped > 0 && dropped == std::max<uint64_t>(used, 1) && clean_rounds_ >= kCleanRounds;
    clean_rounds_ = dropped > 0 ? 0 : clean_rounds_ + 1;
    group_.rank_status->note_dropped(dropped, is_a_step);
  }

 private:
  struct Forward {
    uint64_t first_node;  // The number of the first autograd node that it may have made.
    bool expects_round;
    bool is_reached = false;
  };

  const GroupState& group_;
  std::vector<Forward> forwards_;  // Since the last round.
  uint64_t clean_rounds_ = 0;
};

}  // namespace bucketred
