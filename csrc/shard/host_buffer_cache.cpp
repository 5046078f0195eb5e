#include "shard/host_buffer_cache.h"

#include <ATen/ops/empty.h>

namespace bucketred {

at::Tensor HostBufferCache::take(int64_t numel, at::ScalarType type) {
  constexpr size_t kMost = 16;  // Beyond that, the reader is keeping them.
  const int64_t bytes = numel * static_cast<int64_t>(c10::elementSize(type));
  const auto is_idle = [](const at::Tensor& block) { return block.storage().use_count() == 1; };
  const auto found = std::ranges::find_if(blocks_, [&](const at::Tensor& block) {
    return is_idle(block) && bytes <= block.numel() && block.numel() <= 2 * bytes;
  });
  at::Tensor block;
  if (found != blocks_.end()) block = *found;
  int idle = 0;
  std::erase_if(blocks_, [&](const at::Tensor& each) {
    return !each.is_same(block) && is_idle(each) && (!block.defined() || ++idle > 1);
  });
  if (!block.defined()) {
    if (blocks_.size() == kMost) blocks_.erase(blocks_.begin());
    block = blocks_.emplace_back(at::empty({bytes}, at::kByte));
  }
  return block.narrow(0, 0, bytes).view(type);
}

}  // namespace bucketred
