// The most that ranks take from each other. Each is far above any real model, and is checked before
// memory is spent on it. Those of checkpoints are in python/bucketred/_checkpoint/limits.py.
#pragma once

#include <cstdint>

namespace bucketred::limits {

// The parameters and buffers of one wrapper. This also bounds its part of the ledger.
constexpr uint64_t kTensors = 1 << 20;

// The elements of all its tensors together, so that no count of bytes can overflow.
constexpr uint64_t kElements = uint64_t{1} << 56;

constexpr uint64_t kDimensions = 1 << 10;
constexpr uint64_t kNameBytes = 1 << 16;

// The distinct answers in one `all_gather_bytes` together, such as the ranks' descriptors.
constexpr uint64_t kGatheredBytes = 1 << 30;

}  // namespace bucketred::limits
