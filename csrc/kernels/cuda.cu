#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/tiles.h"

namespace bucketred::kernels {
namespace {

// __grid_constant__ lets threads index the argument in place, without a private copy of it.
template <typename M>
__global__ void __launch_bounds__(kThreads) move_tiles(const __grid_constant__ Batch batch) {
  Tiling<M>::move_tile(batch, blockIdx.x, static_cast<int>(threadIdx.x));
}

struct Launcher {
  const Job& job;
  cudaStream_t stream;

  template <typename M>
  void operator()(M) const {
    Tiling<M>::for_each_batch(job, [this](const Batch& batch) {
      move_tiles<M><<<batch.tiles, kThreads, 0, stream>>>(batch);
      C10_CUDA_KERNEL_LAUNCH_CHECK();
    });
  }
};

}  // namespace

void run_on_cuda(const Job& job, int device) {
  const auto index = static_cast<c10::DeviceIndex>(device);
  const c10::cuda::CUDAGuard guard(index);
  visit_move(job, Launcher{job, c10::cuda::getCurrentCUDAStream(index)});
}

bool cuda_kernels_run_on(int device) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  cudaFuncAttributes attributes;
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, move_tiles<Move<Mode::pack, float, float>>);
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());  // Clears it.
  return status == cudaSuccess;
}

}  // namespace bucketred::kernels
