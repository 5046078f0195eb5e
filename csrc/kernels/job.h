#pragma once

// NVRTC compiles this header too, without the parts that only the host uses.
#ifndef __CUDACC_RTC__
#include <cstdint>
#include <vector>
#endif

namespace bucketred::kernels {

// Complex tensors are passed as pairs of their real type.
enum class Type { f16, bf16, f32, f64 };

enum class Mode {
  pack,    // bucket = scale * tensor
  unpack,  // tensor = scale * bucket
  add,     // tensor += scale * bucket
};

// Where the elements of a strided tensor lie, taken in the bucket's element order.
struct Layout {
  static constexpr int kMaxDims = 8;

  int dims;
  int64_t sizes[kMaxDims];  // Slowest first.
  int64_t strides[kMaxDims];

  bool operator==(const Layout&) const = default;
};

// A run of bucket elements and its tensor, which may be that very run, but no other part of it.
struct Segment {
  static constexpr int32_t kDense = -1;

  void* tensor;  // Null, when packing, for zeros.
  int64_t offset;
  int64_t numel;
  int32_t layout;       // Its number in the list of layouts, or kDense.
  uint32_t first_tile;  // Set by the launcher that needs it.
};

#ifndef __CUDACC_RTC__
// One pass over a bucket.
struct Job {
  Mode mode;
  Type tensor_type;
  Type bucket_type;
  void* bucket;
  double scale;
  std::vector<Segment> segments;
  std::vector<Layout> layouts;
  bool is_cached = false;  // A CPU should keep the bucket in its cache.

  // If set, one for each segment. Packing raises it if it writes a NaN or infinity there.
  bool* flags = nullptr;
};

void run_on_cpu(const Job& job);

// Runs the CUDA kernel's own body for every block and thread, on host memory. For tests.
void run_tiles_on_cpu(const Job& job);

// In a CUDA build only. The job goes on the device's current stream.
void run_on_cuda(const Job& job, int device);
bool cuda_kernels_run_on(int device);
#endif

}  // namespace bucketred::kernels
