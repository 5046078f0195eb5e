#pragma once

#include <cstdint>
#include <vector>

#include "core/control_channel.h"

namespace bucketred {

// What the ranks tell each other to agree on the next reduce-scatters. See [Note: flushes].
class Requests {
 public:
  // A rank that is not `in_backward` will get no more gradients, so nobody waits for it to.
  // If any rank `is_careful`, the ranks check that all are paused before they launch.
  Requests(size_t parameters, bool in_backward, bool is_careful);

  // This rank holds a gradient of the parameter. One that is `overdue` cannot wait for the others'.
  void offer(size_t number, bool overdue);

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
  std::vector<size_t> due() const;

 private:
  static constexpr uint64_t kInBackward = 1, kCareful = 2, kRunning = 4;
  enum Row { kHeld, kAwaited, kOverdue, kRows };

  static size_t word(Row row, size_t number) { return 1 + number / 64 * kRows + row; }

  size_t parameters_;
  std::vector<uint64_t> words_;
};

}  // namespace bucketred
