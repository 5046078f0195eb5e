#pragma once

#include <cstdint>
#include <vector>

namespace bucketred {

// One wrapper's forwards since its last round. A rank that skips a batch after its forward, or
// swaps in a constant loss, *drops* a forward: no backward reaches it, and one reaches a later one.
// From then on it pairs each step with the others' step before. It is used under the group's lock.
class Forwards {
 public:
  // Takes the number of the first node that it may make, and whether a round should follow it.
  void begin(uint64_t first_node, bool expects_round);

  // A backward has come to this node of some output.
  void reach(uint64_t node);

  struct Dropped {
    uint64_t forwards = 0;

    // As many as this round has used, on a rank whose last rounds dropped none. Anything else may
    // well be a habit, or an evaluation.
    bool is_a_step = false;
  };
  Dropped end_round();

 private:
  struct Forward {
    uint64_t first_node;
    bool expects_round;
    bool is_reached = false;
  };

  std::vector<Forward> forwards_;
  uint64_t clean_rounds_ = 0;
};

}  // namespace bucketred
