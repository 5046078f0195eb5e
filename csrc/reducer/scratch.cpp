#include "reducer/scratch.h"

namespace bucketred {

Scratch::Number Scratch::request(int64_t bytes, c10::Device device) {
  constexpr int64_t kWidestElement = 16;
  std::deque<Number>& turns = turns_[device];
  if (turns.size() < per_device_) {
    turns.push_back(blocks_.size());
    blocks_.push_back({device});
  } else {
    turns.push_back(turns.front());
    turns.pop_front();
  }
  Block& block = blocks_[turns.back()];
  block.bytes = std::max(block.bytes, (bytes + kWidestElement - 1) & -kWidestElement);
  return turns.back();
}

void Scratch::allocate(Transport& transport) {
  for (Block& block : blocks_) {
    block.memory = transport.allocate(block.bytes, at::kByte, block.device);
  }
}

at::Tensor Scratch::get(Number request, int64_t numel, at::ScalarType type, int64_t offset) const {
  const auto bytes = numel * static_cast<int64_t>(c10::elementSize(type));
  return blocks_[request].memory.narrow(0, offset, bytes).view(type);
}

}  // namespace bucketred
