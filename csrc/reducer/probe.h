#pragma once

#include <c10/core/Stream.h>

#include <mutex>

#include "comm/packer.h"
#include "reducer/inventory.h"

namespace bucketred {

// For `find_nonfinite`. It packs with the kernel's flags on, and at the end of the round says where
// a NaN or infinity was before the sum. The courier's thread may add flags. All else is under the
// group's lock.
class Probe final : private FlagSink {
 public:
  // Whose gradient a piece is: a Slot, a Shard, or null.
  using Source = const void*;

  explicit Probe(bool is_on) : is_on_(is_on) {}
  bool is_on() const { return is_on_; }

  void note_arrival(const Slot& slot) {
    if (is_on_) arrivals_.try_emplace(&slot, arrivals_.size());
  }

  // For a Packer. Null unless it is on.
  FlagSink* flag_sink() { return is_on_ ? this : nullptr; }

  // For a sparse gradient, which no kernel packs.
  void inspect_sparse(const Slot& slot);

  // Collective if it is on, and then it waits for the device. Returns the same warning on all
  // ranks, for the first of each run of rounds that have such a value.
  std::optional<std::string> report(const Inventory& inventory, ControlChannel& channel,
                                    int64_t round);

  void end_round();

 private:
  struct Reading {
    at::Tensor flags;
    std::vector<Source> sources;  // One for each flag.
    c10::Stream stream;
  };

  void add(at::Tensor flags, std::vector<Source> sources) override;
  std::string find(const Inventory& inventory);

  const bool is_on_;
  bool was_found_ = false;  // In the last round, on any rank.
  std::unordered_map<const Slot*, size_t> arrivals_;

  std::mutex mutex_;
  std::vector<Reading> readings_;
};

}  // namespace bucketred
