// Loads and launches cuda.cu's kernels through the CUDA driver, which takes no toolkit to build.
#pragma once

#include <span>
#include <string>

#include "kernels/job.h"

namespace bucketred::kernels {

// cuda.cu, compiled for one architecture.
struct CudaImage {
  std::string name;
  int oldest, newest;  // The compute capabilities that it runs on, with 8.6 as 86.
  std::string code;    // A cubin, or PTX.
};

// The kernels on one device, which stay loaded until the process ends. Any thread may launch.
class CudaModule {
 public:
  // Loads the first image that fits the device and that the driver accepts, or throws the reason.
  CudaModule(std::span<const CudaImage> images, int device);

  // `stream` is a cudaStream_t of the device.
  void launch(const Job& job, void* stream) const;

 private:
  void load(const CudaImage& image);

  void* context_ = nullptr;
  void* functions_[3][4][4] = {};  // By mode, tensor type and bucket type.
};

// At import, which does not start CUDA. Each device takes the first image that fits it.
void set_cuda_images(std::vector<CudaImage> images);

// Why the kernels did not load on the device. Empty if they did, or if nothing has tried.
std::string cuda_failure(int device);

}  // namespace bucketred::kernels
