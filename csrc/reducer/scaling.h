#pragma once

#include <c10/core/ScalarType.h>

#include <bit>

namespace bucketred {

// The division by the number of ranks, split around the sum. See [Note: fp16 means]. Other types
// have the range to divide first, which saves a pass.
struct Scaling {
  Scaling(at::ScalarType wire, int ranks) {
    const bool is_half = c10::toRealValueType(wire) == at::kHalf;
    const double divisor = is_half ? std::bit_ceil(static_cast<unsigned>(ranks)) : ranks;
    before = 1 / divisor;
    after = divisor / ranks;
  }

  double before;
  double after;
};

}  // namespace bucketred
