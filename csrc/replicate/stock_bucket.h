#pragma once

#include <ATen/core/Tensor.h>

#include "core/control_channel.h"
#include "core/error.h"

namespace bucketred {

// What a stock DDP hands to its comm hook.
struct StockBucket {
  at::Tensor buffer;
  std::vector<at::Tensor> parameters;
  size_t index;
  bool is_last;
  bool is_uncounted;  // This rank has joined, and the mean is over those that have not.
};

// Equal on ranks whose buckets can be summed in type `wire`.
uint64_t fingerprint(const StockBucket& bucket, at::ScalarType wire);

// Collective, once the fingerprints are known to differ. It is the same error on every rank.
Error explain_difference(const StockBucket& bucket, at::ScalarType wire, ControlChannel& channel);

}  // namespace bucketred
