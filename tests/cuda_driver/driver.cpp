// Stands in for libcuda.so.1, with the prototypes of NVIDIA's own cuda.h. It runs cuda.cu on the
// host, and returns the real driver's errors for a missing or wrong context.
//
// CARDS lists the devices' compute capabilities. An image that begins with "refused" does not load.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>
#include <vector>

namespace {
thread_local struct {
  unsigned x;
} blockIdx, threadIdx;
}  // namespace

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#include "kernels/cuda.cu"

using bucketred::kernels::Batch;

struct CUctx_st {
  int device;
};
struct CUmod_st {
  CUcontext context;
};
struct CUfunc_st {
  CUcontext context;
  void (*kernel)(Batch);
};

namespace {

bool is_started = false;
CUctx_st contexts[] = {{0}, {1}, {2}, {3}};
thread_local std::vector<CUcontext> stack;

std::vector<int> cards() {
  std::vector<int> found;
  std::istringstream words(std::getenv("CARDS"));
  for (int card; words >> card;) found.push_back(card);
  return found;
}

}  // namespace

CUresult cuInit(unsigned flags) {
  is_started = true;
  std::puts("cuInit");
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ? "the PTX is too new" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!is_started) return CUDA_ERROR_NOT_INITIALIZED;
  if (ordinal < 0 || ordinal >= std::ssize(cards())) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    *value = cards()[device] / 10;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    *value = cards()[device] % 10;
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack.back();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (stack.size() != 1) return CUDA_ERROR_INVALID_CONTEXT;
  const std::string_view text(static_cast<const char*>(image));
  if (text.starts_with("refused")) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  const char* shown = text.starts_with("\177ELF") ? "a cubin" : text.data();
  std::printf("device %d loads %.20s\n", stack.back()->device, shown);
  *module = new CUmod_st{stack.back()};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* kernel = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  std::printf("finds %s\n", name);
  *function = new CUfunc_st{module->context, reinterpret_cast<void (*)(Batch)>(kernel)};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void** arguments, void** extra) {
  if (stack.size() != 1 || stack.back() != function->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!blocks || blocks_y * blocks_z * threads_y * threads_z != 1 || shared || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::printf("device %d launches on %p\n", stack.back()->device, static_cast<void*>(stream));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      function->kernel(*static_cast<Batch*>(arguments[0]));
    }
  }
  return CUDA_SUCCESS;
}
