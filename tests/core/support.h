// Simulated ranks, and made-up parameters and plans.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check.h"
#include "core/control_channel.h"
#include "core/plan.h"

namespace bucketred::testing {

// Runs `body` once for each rank, on a thread of its own. What would hang a real group fails the
// test: long merges of different lengths, or a rank that returns while others merge.
void run_ranks(int size, const std::function<void(ControlChannel&)>& body);

// The channel of a group of one.
class LoneChannel : public ControlChannel {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void raw_or(std::span<uint64_t>) override { ++merges; }

  int merges = 0;
};

// SplitMix64. The standard distributions give different numbers in different libraries.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint32_t below(size_t end) {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return static_cast<uint32_t>((bits ^ bits >> 31) % end);
  }

  bool one_in(size_t odds) { return below(odds) == 0; }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t left = items.size(); left > 1; --left)
      std::swap(items[left - 1], items[below(left)]);
  }

 private:
  uint64_t state_;
};

using Indices = std::vector<Index>;

// 0, 1, ... count - 1.
Indices first(size_t count);

// A trainable, contiguous float32 parameter on the CPU.
Descriptor parameter(std::string name, std::vector<int64_t> shape);

// `count` such parameters of `numel` elements each.
std::vector<RosterEntry> parameters(size_t count, int64_t numel = 4);

// The members of each bucket.
std::vector<Indices> members_of(const Plan& plan);

// The message of the mismatch that `body` throws, if it throws.
std::optional<std::string> mismatch_of(const std::function<void()>& body);

}  // namespace bucketred::testing
