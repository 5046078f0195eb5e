// The process's compiled CUDA kernels, and the devices that have loaded them.
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "kernels/cuda_module.h"

namespace bucketred::kernels {
namespace {

struct CudaDevices {
  std::mutex mutex;
  std::vector<CudaImage> images;
  std::map<int, CudaModule> modules;
  std::map<int, std::string> failures;
};

// Never destroyed, since other threads may still launch while the process exits.
CudaDevices& devices = *new CudaDevices;

}  // namespace

void set_cuda_images(std::vector<CudaImage> images) {
  const std::lock_guard lock(devices.mutex);
  devices.images = std::move(images);
}

std::string cuda_failure(int device) {
  const std::lock_guard lock(devices.mutex);
  return devices.failures[device];
}

#ifdef BUCKETRED_CUDA
bool cuda_kernels_run_on(int device) {
  if (device < 0) device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice().index();
  const std::lock_guard lock(devices.mutex);
  try {
    devices.modules.try_emplace(device, devices.images, device);
    return true;
  } catch (const std::runtime_error& error) {
    devices.failures[device] = error.what();
    return false;
  }
}

void run_on_cuda(const Job& job, int device) {
  std::unique_lock lock(devices.mutex);
  const CudaModule& module = devices.modules.at(device);
  lock.unlock();
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const c10::Stream stream = cuda.getStream({c10::kCUDA, static_cast<c10::DeviceIndex>(device)});
  module.launch(job, cuda.getStreamNativeHandle(stream));
}
#endif

}  // namespace bucketred::kernels
