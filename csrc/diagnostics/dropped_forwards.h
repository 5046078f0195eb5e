#pragma once

#include "reducer/group_state.h"

namespace bucketred {

// Finds the forwards that a rank has *dropped*, for its RankStatus. A rank that skips a batch after
// its forward, or swaps in a constant loss, drops one: no backward reaches it, and one reaches a
// later one. From then on it pairs each step with the others' step before. It is used under the
// group's lock.
class DroppedForwards final : public RoundObserver {
 public:
  explicit DroppedForwards(const GroupState& group) : group_(group) {}

  void on_forward(bool expects_round) override;
  void on_output() override;
  void on_round_end(const RoundRecord&) override;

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
