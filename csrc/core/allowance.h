#pragma once

#include <algorithm>
#include <cstdint>

namespace bucketred {

// How far beyond its memory budget a rank may run ahead of the others. See [Note: flushes].
//
// A rank that has waited in vain doubles it, and so gets past any point at which a peer is blocked.
// It lapses after some rounds, and after four times as many each time that it is needed again.
// Only the thread that holds the group's lock uses it.
class Allowance {
 public:
  int64_t factor() const { return factor_; }

  void widen() {
    if (factor_ == 1) rounds_left_ = lifetime_ = std::min(4 * lifetime_, kMost);
    factor_ = std::min(2 * factor_, kMost);
  }

  void end_round() {
    if (factor_ > 1 && --rounds_left_ == 0) factor_ = 1;
  }

 private:
  static constexpr int64_t kMost = 1 << 20;

  int64_t factor_ = 1, lifetime_ = 4, rounds_left_ = 0;
};

}  // namespace bucketred
