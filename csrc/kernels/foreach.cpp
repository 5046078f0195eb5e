#include "kernels/foreach.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "kernels/element.h"

namespace bucketred::kernels {
namespace {

at::Tensor place_of(const Piece& piece, const at::Tensor& bucket) {
  if (!piece.tensor || piece.start) return bucket.narrow(0, piece.offset, piece.numel);
  const at::IntArrayRef sizes = piece.tensor->sizes();
  return bucket.as_strided(sizes, dense_strides(sizes, piece.order),
                           bucket.storage_offset() + piece.offset);
}

// The value to store in `to`, worked out in at least fp32. See [Note: fp16 means].
at::Tensor compute(Mode mode, const at::Tensor& from, const at::Tensor& to, double scale) {
  const bool is_double = c10::toRealValueType(from.scalar_type()) == at::kDouble ||
                         c10::toRealValueType(to.scalar_type()) == at::kDouble;
  const at::ScalarType real = is_double ? at::kDouble : at::kFloat;
  const at::ScalarType math = from.is_complex() ? c10::toComplexType(real) : real;
  at::Tensor value = from.to(to.device(), math).mul(scale);
  if (mode == Mode::add) value.add_(to.to(math));
  if (mode != Mode::pack && c10::toRealValueType(to.scalar_type()) == at::kHalf) {
    const at::Tensor parts = value.is_complex() ? at::view_as_real(value) : value;
    parts.copy_(at::where(parts.abs().le(kHalfSlack), parts.clamp(-kHalfMax, kHalfMax), parts));
  }
  // The kernels round fp64 to 16 bits by way of fp32, where torch 2.16 would round once.
  return to.element_size() == 2 ? value.to(at::kFloat) : value;
}

}  // namespace

void move_with_aten(Mode mode, std::span<const Piece> pieces, const at::Tensor& bucket,
                    double scale) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> zeros, sources, targets;
  for (const Piece& piece : pieces) {
    at::Tensor place = place_of(piece, bucket);
    if (!piece.tensor) {
      zeros.push_back(std::move(place));
      continue;
    }
    const at::Tensor tensor =
        piece.start ? piece.tensor->view(-1).narrow(0, *piece.start, piece.numel) : *piece.tensor;
    const at::Tensor& from = mode == Mode::pack ? tensor : place;
    const at::Tensor& to = mode == Mode::pack ? place : tensor;
    const bool alike = from.options().type_equal(to.options()) && from.device() == to.device() &&
                       is_plain(*piece.tensor) && !from.is_complex();
    // On a CPU, foreach would round the scale itself to a 16-bit type.
    const bool can_scale = mode == Mode::pack && (to.element_size() > 2 || !to.is_cpu());
    if (alike && mode != Mode::add && (scale == 1 || can_scale)) {
      sources.push_back(from);
      targets.push_back(to.variable_data());  // On a card, the copy would bump its version.
    } else {
      to.copy_(compute(mode, from, to, scale));
    }
  }
  if (!zeros.empty()) at::_foreach_zero_(zeros);
  if (targets.empty()) return;
  at::_foreach_copy_(targets, sources);
  if (scale != 1) at::_foreach_mul_(targets, scale);
}

}  // namespace bucketred::kernels
