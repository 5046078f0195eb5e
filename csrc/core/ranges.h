#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace bucketred {

// A set of integers, kept as runs.
class Ranges {
 public:
  // None of them may be in the set.
  void add(uint64_t start, uint64_t length) {
    if (length == 0) return;
    count_ += length;
    auto next = runs_.lower_bound(start);
    if (next != runs_.end() && next->first == start + length) {
      length += next->second;
      next = runs_.erase(next);
    }
    if (next != runs_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
      std::prev(next)->second += length;
    } else {
      runs_.emplace_hint(next, start, length);
    }
  }

  // Returns how many of them were in the set.
  uint64_t remove(uint64_t start, uint64_t length) {
    const uint64_t end = start + length, before = count_;
    auto run = runs_.upper_bound(start);
    if (run != runs_.begin()) --run;
    while (run != runs_.end() && run->first < end) {
      const uint64_t run_start = run->first, run_end = run_start + run->second;
      const uint64_t from = std::max(start, run_start), to = std::min(end, run_end);
      if (from >= to) {
        ++run;
        continue;
      }
      count_ -= to - from;
      run = runs_.erase(run);
      if (run_start < from) runs_.emplace_hint(run, run_start, from - run_start);
      if (to < run_end) runs_.emplace_hint(run, to, run_end - to);
    }
    return before - count_;
  }

  // The start of the lowest run that is at least this long.
  std::optional<uint64_t> first_fit(uint64_t length) const {
    for (const auto& [start, available] : runs_) {
      if (available >= length) return start;
    }
    return std::nullopt;
  }

  uint64_t count() const { return count_; }
  const std::map<uint64_t, uint64_t>& runs() const { return runs_; }  // From start to length.

 private:
  std::map<uint64_t, uint64_t> runs_;
  uint64_t count_ = 0;
};

}  // namespace bucketred
