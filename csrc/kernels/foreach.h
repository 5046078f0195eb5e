#pragma once

#include "kernels/pack.h"

namespace bucketred::kernels {

// What the fused kernels do, in ATen operations: for any device, dtype and kind of tensor.
void move_with_aten(Mode mode, std::span<const Piece> pieces, const at::Tensor& bucket,
                    double scale);

}  // namespace bucketred::kernels
