// The process's compiled CUDA kernels, and the devices that have loaded them.
#pragma once

#include "kernels/cuda_module.h"

namespace bucketred::kernels {

// At import, which does not start CUDA. Each device takes the first image that fits it.
void set_cuda_images(std::vector<CudaImage> images);

// Why the kernels did not load on the device. Empty if they did, or if nothing has tried.
std::string cuda_failure(int device);

}  // namespace bucketred::kernels
