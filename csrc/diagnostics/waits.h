#pragma once

#include <algorithm>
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
  static constexpr int64_t kShortSpan = 8, kLongestSpan = 64;

  struct Comparison {
    int64_t first_round = 0, last_round = 0;
    std::vector<int> ranks;             // Their labels.
    std::vector<double> seconds;        // For each, its mean wait in those rounds.
    std::vector<int64_t> empty_rounds;  // And all its rounds so far with no backward or gradient.

    std::optional<int> slowest_rank() const {
      if (ranks.size() < 2) return std::nullopt;
      return ranks[std::ranges::min_element(seconds) - seconds.begin()];
    }
  };

  // The ranks have changed.
  void start_over() {
    rounds_ = 0;
    span_ = {};
  }

  void report(Section section) const {
    const int64_t next = rounds_ + 1;
    const int64_t every = next <= kShortSpan ? 1 : next <= kLongestSpan ? kShortSpan : kLongestSpan;
    section.set(Section::Flag::timed, next % every == 0);
  }

  // For a round that has not failed. Collective.
  void review(const Section& section, double seconds, bool is_empty, int64_t round,
              ControlChannel& channel) {
    ++rounds_;
    empty_rounds_ += is_empty;
    if (span_.rounds++ == 0) span_.first_round = round;
    span_.seconds += seconds;
    if (!section.has(Section::Flag::timed)) return;
    compare(round, channel);
    // The first round says who was slow to start, which would drown the next few.
    if (rounds_ == 1 || rounds_ >= kLongestSpan) span_ = {};
  }

  const Comparison& comparison() const { return comparison_; }

 private:
  void compare(int64_t round, ControlChannel& channel) {
    constexpr double kTicksPerSecond = 1e9;
    std::vector<uint64_t> words(2 * channel.size());
    const double mean = span_.seconds / static_cast<double>(span_.rounds);
    words[2 * channel.rank()] = static_cast<uint64_t>(mean * kTicksPerSecond);
    words[2 * channel.rank() + 1] = empty_rounds_;
    channel.all_reduce_or({"the comparison of waiting times"}, words);
    comparison_ = {span_.first_round, round, {}, {}, {}};
    for (int rank = 0; rank < channel.size(); ++rank) {
      comparison_.ranks.push_back(channel.label(rank));
      comparison_.seconds.push_back(static_cast<double>(words[2 * rank]) / kTicksPerSecond);
      comparison_.empty_rounds.push_back(static_cast<int64_t>(words[2 * rank + 1]));
    }
  }

  int64_t rounds_ = 0, empty_rounds_ = 0;

  // The rounds that the next comparison is about.
  struct Span {
    int64_t first_round = 0, rounds = 0;
    double seconds = 0;
  } span_;

  Comparison comparison_;
};

}  // namespace bucketred
