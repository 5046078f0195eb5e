#include "diagnostics/waits.h"

#include <algorithm>

namespace bucketred {
namespace {

constexpr int64_t kShortSpan = 8;
constexpr double kTicksPerSecond = 1e9;

}  // namespace

std::optional<int> Waits::Comparison::slowest_rank() const {
  if (ranks.size() < 2) return std::nullopt;
  return ranks[std::ranges::min_element(seconds) - seconds.begin()];
}

void Waits::start_over() {
  rounds_ = 0;
  span_ = {};
}

void Waits::report(Section section) const {
  const int64_t next = rounds_ + 1;
  const int64_t every = next <= kShortSpan ? 1 : next <= kLongestSpan ? kShortSpan : kLongestSpan;
  section.set(Section::Flag::timed, next % every == 0);
}

void Waits::review(const Section& section, double seconds, bool is_empty, int64_t round,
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

void Waits::compare(int64_t round, ControlChannel& channel) {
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

}  // namespace bucketred
