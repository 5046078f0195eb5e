#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/control_channel.h"

namespace bucketred {

// What the ranks tell each other to agree on the next reduce-scatters. See [Note: flushes].
class Requests {
 public:
  // A rank that is not `in_backward` will get no more gradients, so nobody waits for it to.
  // If any rank `is_careful`, the ranks check that all are paused before they launch.
  Requests(size_t parameters, bool in_backward, bool is_careful)
      : parameters_(parameters), words_(word(kHeld, parameters + 63)) {
    words_[0] = (in_backward ? kInBackward | kRunning : 0) | (is_careful ? kCareful : 0);
    for (size_t number = 0; in_backward && number < parameters; number += 64) {
      words_[word(kAwaited, number)] = ~uint64_t{0};
    }
  }

  // This rank holds a gradient of the parameter. One that is `overdue` cannot wait for the others'.
  void offer(size_t number, bool overdue) {
    const uint64_t bit = uint64_t{1} << number % 64;
    words_[word(kHeld, number)] |= bit;
    words_[word(kAwaited, number)] &= ~bit;
    if (overdue) words_[word(kOverdue, number)] |= bit;
  }

  // This rank pauses its backward until none is running.
  void pause() { words_[0] &= ~kRunning; }

  void exchange(ControlChannel& channel) {
    channel.all_reduce_or({"a round of sharded gradients"}, words_);
  }
  std::span<uint64_t> words() { return words_; }  // For an exchange that carries more.

  // After the exchange, the same on all ranks.
  bool any_in_backward() const { return words_[0] & kInBackward; }
  bool any_running() const { return words_[0] & kRunning; }
  bool any_careful() const { return words_[0] & kCareful; }

  // The parameters to reduce now, in ascending order: those that are overdue on any rank, and those
  // that some rank holds and none awaits.
  std::vector<size_t> due() const {
    std::vector<size_t> due;
    for (size_t base = 0; word(kHeld, base) < words_.size(); base += 64) {
      const auto row = [&](Row which) { return words_[word(which, base)]; };
      for (uint64_t bits = (row(kHeld) & ~row(kAwaited)) | row(kOverdue); bits; bits &= bits - 1) {
        const size_t number = base + std::countr_zero(bits);
        if (number < parameters_) due.push_back(number);
      }
    }
    return due;
  }

 private:
  static constexpr uint64_t kInBackward = 1, kCareful = 2, kRunning = 4;
  enum Row { kHeld, kAwaited, kOverdue, kRows };

  static size_t word(Row row, size_t number) { return 1 + number / 64 * kRows + row; }

  size_t parameters_;
  std::vector<uint64_t> words_;
};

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
