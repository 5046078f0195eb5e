#pragma once

#include <c10/core/Stream.h>

#include <mutex>

#include "comm/packer.h"
#include "reducer/slot_table.h"

namespace bucketred {

// Once enabled for `find_nonfinite`, it keeps the pack kernels' flags for NaN and infinity until
// the round ends. Any thread may add flags. All else is under the group's lock.
class NonfiniteFlags final : private FlagSink {
 public:
  // Whose gradient a piece is: a Slot, its `engine_state`, or null.
  using Source = const void*;

  void enable() { is_on_ = true; }
  bool is_on() const { return is_on_; }

  void note_arrival(const Slot& slot) {
    if (is_on_) arrivals_.try_emplace(&slot, arrivals_.size());
  }

  // For a Packer. Null unless it is on.
  FlagSink* flag_sink() { return is_on_ ? this : nullptr; }

  // For a sparse gradient, which no kernel packs.
  void inspect_sparse(const Slot& slot);

  // The slots whose gradients have had such a value, in order of arrival. It waits for the device.
  std::vector<const Slot*> flagged(const SlotTable& slot_table);

  void end_round();

 private:
  struct Reading {
    at::Tensor flags;
    std::vector<Source> sources;  // One for each flag.
    c10::Stream stream;
  };

  void add(at::Tensor flags, std::vector<Source> sources) override;

  bool is_on_ = false;
  std::unordered_map<const Slot*, size_t> arrivals_;

  std::mutex mutex_;
  std::vector<Reading> readings_;
};

}  // namespace bucketred
