#pragma once

#include <deque>

#include "comm/transport.h"

namespace bucketred {

// The memory for a series of collectives, allocated before the first is launched, so that none can
// fail halfway for want of it. They take turns on a few blocks of each device.
class Scratch {
 public:
  using Number = size_t;

  // A collective must be over when the `blocks`-th after it on its device begins.
  explicit Scratch(size_t blocks) : per_device_(blocks) {}

  // Call it for each collective, in their order, and then `allocate`.
  Number request(int64_t bytes, c10::Device device);
  bool is_empty() const { return blocks_.empty(); }
  void allocate(Transport& transport);

  // A flat tensor, which starts `offset` bytes into the request's memory.
  at::Tensor get(Number request, int64_t numel, at::ScalarType type, int64_t offset = 0) const;

 private:
  struct Block {
    c10::Device device;
    int64_t bytes = 0;
    at::Tensor memory = {};
  };

  size_t per_device_;
  std::vector<Block> blocks_;
  std::unordered_map<c10::Device, std::deque<Number>> turns_;  // The longest unused first.
};

}  // namespace bucketred
