// Single passes of an optimizer's step over a contiguous CPU slice, where ATen would take several.
#pragma once

#include <ATen/core/Tensor.h>

namespace bucketred::kernels {

// Infinite or NaN if any element is. Its bits do not depend on the processor or the threads.
double sum_of_squares(const at::Tensor& slice);

// Gives an fp32 master each 16-bit weight that is not its own rounding, and so has been edited.
void follow(const at::Tensor& master, const at::Tensor& weights);

}  // namespace bucketred::kernels
