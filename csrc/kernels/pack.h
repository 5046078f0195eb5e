#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>
#include <span>

#include "kernels/job.h"

namespace bucketred::kernels {

// A tensor and its place in a bucket.
struct Piece {
  const at::Tensor* tensor;  // Null, when packing, for zeros.
  int64_t offset;
  int64_t numel;
  at::IntArrayRef order;  // The element order in the bucket: dimensions from slowest to fastest.

  // If set, the piece is only the elements from here on of a contiguous tensor, and has no order.
  std::optional<int64_t> start = {};
};

enum class Launcher {
  automatic,
  cached,        // The same, for a small bucket that is read at once, and whose memory is reused.
  tiles_on_cpu,  // For tests: the CUDA kernel's body on CPU tensors.
  foreach,       // ATen's operations, as for a device that has no kernel of ours.
};

// Moves all pieces in one pass, scaling and casting on the way. A tensor may have any strides, and
// may be its own place in the bucket. On a device, the work goes on the current stream.
void move(Mode mode, std::span<const Piece> pieces, const at::Tensor& bucket, double scale,
          Launcher launcher = Launcher::automatic);

struct Flags {
  at::Tensor nonfinite;        // Of bool, on the bucket's device.
  std::vector<size_t> pieces;  // The number of the piece that each is for.
};

// Packs, and in the same pass flags each piece whose place gets a NaN or infinity.
Flags pack_with_flags(std::span<const Piece> pieces, const at::Tensor& bucket, double scale,
                      Launcher launcher = Launcher::automatic);

// The kernels' name for a tensor's type, if they know it.
std::optional<Type> type_of(const at::Tensor& tensor);

// Whether the device has fused kernels in this build.
bool is_fused(c10::Device device);

// Whether a tensor's memory simply holds its values: not sparse, lazily conjugated or a wrapper.
bool is_plain(const at::Tensor& tensor);

// For sizes or strides. Their own operator== calls memcmp, which takes several times as long.
inline bool are_same(at::IntArrayRef a, at::IntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::equal_to<>());
}

// Whether a tensor's elements lie in `order` without gaps.
bool is_dense_in(const at::Tensor& tensor, at::IntArrayRef order);

// The strides that make it so.
c10::DimVector dense_strides(at::IntArrayRef sizes, at::IntArrayRef order);

}  // namespace bucketred::kernels
