#pragma once

#include <c10/core/ScalarType.h>

#include <bit>

namespace bucketred {

// The division by the number of ranks: in packing, in the sum, and in unpacking.
struct Scaling {
  // See [Note: fp16 means]. Other types have the range to divide first, which saves a pass.
  static Scaling around_sum(at::ScalarType wire, int ranks) {
    const bool is_half = c10::toRealValueType(wire) == at::kHalf;
    const double divisor = is_half ? std::bit_ceil(static_cast<unsigned>(ranks)) : ranks;
    return {1 / divisor, 1, divisor / ranks};
  }

  // For a transport that takes terms. It adds in fp32 at least, and rounds the mean once.
  static Scaling in_sum(int ranks) { return {1, 1.0 / ranks, 1}; }

  // A gradient that is cast may fit its new type only once it is divided.
  static Scaling of(bool takes_terms, bool is_cast, at::ScalarType wire, int ranks) {
    return takes_terms && !is_cast ? in_sum(ranks) : around_sum(wire, ranks);
  }

  double before;
  double during;
  double after;
};

}  // namespace bucketred
