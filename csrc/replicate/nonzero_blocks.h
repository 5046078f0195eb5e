#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <vector>

#include "comm/transport.h"

namespace bucketred {

// Which parts of a flat bucket hold anything but zeros. Stock DDP fills the places of unused
// parameters with zeros, and a long stretch of those on every rank need not travel.
class NonzeroBlocks {
 public:
  // It looks at CPU memory only. A block costs one read of a few bytes, unless it is all zeros.
  explicit NonzeroBlocks(const at::Tensor& buffer);

  // One bit a block, whatever the bucket's size, so that ranks can merge them before they know that
  // their sizes agree.
  std::array<uint64_t, 4> bits = {};

  // Ranges that cover all set blocks. A gap is left only where it is worth a further collective.
  std::vector<Extent> spans() const;

 private:
  static constexpr int64_t kMost = 4 * 64;

  bool is_set(int64_t block) const { return bits[block / 64] >> block % 64 & 1; }
  Extent range(int64_t block) const;

  int64_t numel_, element_bytes_, block_numel_, count_;
};

}  // namespace bucketred
