#pragma once

#include <deque>

#include "comm/transport.h"

namespace bucketred {

// The memory for a series of collectives, allocated before the first is launched, so that none can
// fail halfway for want of it. They use a few blocks of each device in rotation. For one thread.
class BufferPool {
 public:
  // Call it for each collective, in their order, and then `allocate`. Returns its block. It must be
  // over when the `blocks`-th after it on its device begins.
  size_t request(int64_t bytes, c10::Device device, size_t blocks = 2);
  void allocate(Transport& transport);
  bool is_empty() const { return blocks_.empty(); }

  // A flat tensor, which starts `offset` bytes into the block.
  at::Tensor get(size_t block, int64_t numel, at::ScalarType type, int64_t offset = 0) const;

 private:
  struct Block {
    c10::Device device;
    int64_t bytes = 0;
    at::Tensor memory = {};
  };

  std::vector<Block> blocks_;
  std::unordered_map<c10::Device, std::deque<size_t>> rotations_;  // The longest unused first.
};

}  // namespace bucketred
