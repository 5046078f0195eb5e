#pragma once

#include <optional>
#include <vector>

#include "core/ledger.h"

namespace bucketred {

// How long each rank has waited for the others. All leave the ledger's exchange together, so the
// one that waits least came last, wherever it lost its time, and no clocks need agree.
//
// The ranks compare their sums in each of the first rounds, and then ever more rarely. It is used
// under the group's lock.
class Waits {
 public:
  static constexpr int64_t kLongestSpan = 64;

  struct Comparison {
    int64_t first_round = 0, last_round = 0;
    std::vector<int> ranks;             // Their labels.
    std::vector<double> seconds;        // For each, its mean wait in those rounds.
    std::vector<int64_t> empty_rounds;  // And all its rounds so far with no backward or gradient.

    std::optional<int> slowest_rank() const;
  };

  // The ranks have changed.
  void start_over();

  void report(Section section) const;

  // For a round that has not failed. Collective.
  void review(const Section& section, double seconds, bool is_empty, int64_t round,
              ControlChannel& channel);

  const Comparison& comparison() const { return comparison_; }

 private:
  void compare(int64_t round, ControlChannel& channel);

  int64_t rounds_ = 0, empty_rounds_ = 0;

  // The rounds that the next comparison is about.
  struct Span {
    int64_t first_round = 0, rounds = 0;
    double seconds = 0;
  } span_;

  Comparison comparison_;
};

}  // namespace bucketred
