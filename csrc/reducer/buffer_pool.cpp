#include "reducer/buffer_pool.h"

namespace bucketred {

size_t BufferPool::request(int64_t bytes, c10::Device device, size_t blocks) {
  constexpr int64_t kWidestElement = 16;
  std::deque<size_t>& rotation = rotations_[device];
  if (rotation.size() < blocks) {
    rotation.push_back(blocks_.size());
    blocks_.push_back({device});
  } else {
    rotation.push_back(rotation.front());
    rotation.pop_front();
  }
  Block& block = blocks_[rotation.back()];
  block.bytes = std::max(block.bytes, (bytes + kWidestElement - 1) & -kWidestElement);
  return rotation.back();
}

void BufferPool::allocate(Transport& transport) {
  for (Block& block : blocks_) {
    block.memory = transport.allocate(block.bytes, at::kByte, block.device);
  }
}

at::Tensor BufferPool::get(size_t block, int64_t numel, at::ScalarType type, int64_t offset) const {
  const auto bytes = numel * static_cast<int64_t>(c10::elementSize(type));
  return blocks_[block].memory.narrow(0, offset, bytes).view(type);
}

}  // namespace bucketred
