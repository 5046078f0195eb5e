#include "replicate/nonzero_blocks.h"

#include <ATen/ceil_div.h>

#include <algorithm>
#include <cstring>

namespace bucketred {
namespace {

constexpr int64_t kUnit = 1 << 16;  // Elements.

// Gloo moves about this much in the time that it takes to start a collective.
constexpr int64_t kWorthwhileGapBytes = 2 << 20;

bool is_zero(const char* bytes, int64_t count) {
  return bytes[0] == 0 && std::memcmp(bytes, bytes + 1, count - 1) == 0;
}

}  // namespace

NonzeroBlocks::NonzeroBlocks(const at::Tensor& buffer)
    : numel_(buffer.numel()),
      element_bytes_(buffer.element_size()),
      block_numel_(kUnit * std::max<int64_t>(
                               1, at::ceil_div(numel_, kUnit * (buffer.is_cpu() ? kMost : 1)))),
      count_(at::ceil_div(numel_, block_numel_)) {
  const auto* bytes = buffer.is_cpu() ? static_cast<const char*>(buffer.const_data_ptr()) : nullptr;
  for (int64_t block = 0; block < count_; ++block) {
    const auto [offset, numel] = range(block);
    if (bytes && is_zero(bytes + offset * element_bytes_, numel * element_bytes_)) continue;
    bits[block / 64] |= uint64_t{1} << block % 64;
  }
}

Extent NonzeroBlocks::range(int64_t block) const {
  return {block * block_numel_, std::min(block_numel_, numel_ - block * block_numel_)};
}

std::vector<Extent> NonzeroBlocks::spans() const {
  std::vector<Extent> spans;
  for (int64_t block = 0; block < count_; ++block) {
    if (!is_set(block)) continue;
    const Extent next = range(block);
    const int64_t gap = spans.empty() ? 0 : next.offset - spans.back().offset - spans.back().numel;
    if (spans.empty() || gap * element_bytes_ >= kWorthwhileGapBytes) {
      spans.push_back(next);
    } else {
      spans.back().numel += gap + next.numel;
    }
  }
  return spans;
}

}  // namespace bucketred
