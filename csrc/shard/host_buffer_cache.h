#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace bucketred {

// Host memory for gathered units, used again once no tensor refers to it. Small allocations split
// the holes that units would leave in malloc's heap, which then grows by dozens of units. It is
// used under its GatherBackend's lock.
class HostBufferCache {
 public:
  at::Tensor take(int64_t numel, at::ScalarType type);
  void clear() { blocks_.clear(); }

 private:
  std::vector<at::Tensor> blocks_;  // Of bytes, in use or not.
};

}  // namespace bucketred
