// The kernels' entry points. NVRTC compiles this file apart from the extension: see
// python/bucketred/_build/images.py. cuda_module.cpp finds each kernel by its name.
#ifdef __CUDACC_RTC__
#include "kernels/nvrtc_prelude.h"
#endif
#include "kernels/tiles.h"

namespace bucketred::kernels {

using f16 = c10::Half;
using bf16 = c10::BFloat16;
using f32 = float;
using f64 = double;

// __grid_constant__ lets threads index the argument in place, without a private copy of it.
#define BUCKETRED_KERNEL(mode, Tensor, Bucket)                                          \
  extern "C" __global__ void __launch_bounds__(kThreads)                                \
      bucketred_##mode##_##Tensor##_##Bucket(const __grid_constant__ Batch batch) {     \
    Tiling<Move<Mode::mode, Tensor, Bucket>>::move_tile(batch, blockIdx.x,              \
                                                        static_cast<int>(threadIdx.x)); \
  }

#define BUCKETRED_FOR_ALL_BUCKETS(mode, Tensor) \
  BUCKETRED_KERNEL(mode, Tensor, f16)           \
  BUCKETRED_KERNEL(mode, Tensor, bf16)          \
  BUCKETRED_KERNEL(mode, Tensor, f32)           \
  BUCKETRED_KERNEL(mode, Tensor, f64)

#define BUCKETRED_FOR_ALL_TYPES(mode)   \
  BUCKETRED_FOR_ALL_BUCKETS(mode, f16)  \
  BUCKETRED_FOR_ALL_BUCKETS(mode, bf16) \
  BUCKETRED_FOR_ALL_BUCKETS(mode, f32)  \
  BUCKETRED_FOR_ALL_BUCKETS(mode, f64)

BUCKETRED_FOR_ALL_TYPES(pack)
BUCKETRED_FOR_ALL_TYPES(unpack)
BUCKETRED_FOR_ALL_TYPES(add)

}  // namespace bucketred::kernels
