#include "kernels/pack.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "kernels/element.h"

namespace bucketred::kernels {

#ifndef BUCKETRED_CUDA
// Null in this build, unless a library that was loaded earlier defines them, as the tests do.
[[gnu::weak, gnu::visibility("default")]] void run_on_cuda(const Job& job, int device);
[[gnu::weak, gnu::visibility("default")]] bool cuda_kernels_run_on(int device);
#endif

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

// What the fused kernels do, in ATen operations: for any device, dtype and kind of tensor.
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

// Merges dimensions where it can. Null if too many remain.
std::optional<Layout> layout_of(const at::Tensor& tensor, at::IntArrayRef order) {
  Layout layout{};
  const auto append = [&](int64_t size, int64_t stride) {
    if (size == 1) return true;
    if (layout.dims > 0 && layout.strides[layout.dims - 1] == size * stride) {
      size *= layout.sizes[--layout.dims];
    }
    if (layout.dims == Layout::kMaxDims) return false;
    layout.sizes[layout.dims] = size;
    layout.strides[layout.dims++] = stride;
    return true;
  };
  const int64_t parts = tensor.is_complex() ? 2 : 1;
  for (int64_t dim : order) {
    if (!append(tensor.size(dim), parts * tensor.stride(dim))) return std::nullopt;
  }
  return append(parts, 1) ? std::optional(layout) : std::nullopt;
}

// Sorts pieces into one job for each tensor type.
class Jobs {
 public:
  Jobs(Mode mode, const at::Tensor& bucket, Type bucket_type, double scale, size_t pieces)
      : bucket_(bucket), bucket_type_(bucket_type), pieces_(pieces) {
    void* memory = bucket.data_ptr();
    for (size_t type = 0; type < jobs_.size(); ++type) {
      jobs_[type] = {mode, static_cast<Type>(type), bucket_type, memory, scale, {}, {}};
    }
  }

  // Returns the type of its job, or nothing for a piece that the kernels cannot take.
  std::optional<Type> add(const Piece& piece) {
    const int64_t parts = bucket_.is_complex() ? 2 : 1;
    Segment segment{nullptr, piece.offset * parts, piece.numel * parts, Segment::kDense, 0};
    if (!piece.tensor) {
      job(bucket_type_).segments.push_back(segment);
      return bucket_type_;
    }
    const at::Tensor& tensor = *piece.tensor;
    const std::optional<Type> type = type_of(tensor);
    if (!type || !is_plain(tensor) || tensor.device() != bucket_.device() ||
        tensor.is_complex() != bucket_.is_complex()) {
      return std::nullopt;
    }
    Job& chosen = job(*type);
    segment.tensor =
        static_cast<char*>(tensor.data_ptr()) + piece.start.value_or(0) * tensor.element_size();
    if (!is_dense_in(tensor, piece.order)) {
      const std::optional<Layout> layout = layout_of(tensor, piece.order);
      if (!layout) return std::nullopt;
      segment.layout = static_cast<int32_t>(chosen.layouts.size());
      chosen.layouts.push_back(*layout);
    }
    chosen.segments.push_back(segment);
    return type;
  }

  // `flags` go by type, and then in the order of `add`.
  void run(Launcher launcher, bool* flags = nullptr) {
    for (Job& each : jobs_) {
      if (each.segments.empty()) continue;
      each.is_cached = launcher == Launcher::cached;
      if (flags) each.flags = std::exchange(flags, flags + each.segments.size());
      if (launcher == Launcher::tiles_on_cpu) {
        run_tiles_on_cpu(each);
      } else if (bucket_.is_cpu()) {
        run_on_cpu(each);
      } else {
        run_on_cuda(each, bucket_.get_device());
      }
    }
  }

 private:
  Job& job(Type type) {
    Job& found = jobs_[static_cast<size_t>(type)];
    found.segments.reserve(pieces_);
    return found;
  }

  const at::Tensor& bucket_;
  Type bucket_type_;
  size_t pieces_;
  std::array<Job, 4> jobs_;
};

bool is_for_kernels(const at::Tensor& bucket, Launcher launcher) {
  return launcher != Launcher::foreach && type_of(bucket) && is_fused(bucket.device());
}

}  // namespace

void move(Mode mode, std::span<const Piece> pieces, const at::Tensor& bucket, double scale,
          Launcher launcher) {
  if (!is_for_kernels(bucket, launcher)) return move_with_aten(mode, pieces, bucket, scale);
  Jobs jobs(mode, bucket, *type_of(bucket), scale, pieces.size());
  std::vector<Piece> others;
  for (const Piece& piece : pieces) {
    if (piece.numel > 0 && !jobs.add(piece)) others.push_back(piece);
  }
  jobs.run(launcher);
  if (!others.empty()) move_with_aten(mode, others, bucket, scale);
}

Flags pack_with_flags(std::span<const Piece> pieces, const at::Tensor& bucket, double scale,
                      Launcher launcher) {
  std::optional<Jobs> jobs;
  if (is_for_kernels(bucket, launcher)) {
    jobs.emplace(Mode::pack, bucket, *type_of(bucket), scale, pieces.size());
  }
  std::map<Type, std::vector<size_t>> taken;
  std::vector<size_t> others;
  for (size_t number = 0; number < pieces.size(); ++number) {
    if (pieces[number].numel == 0) continue;
    const std::optional<Type> type = jobs ? jobs->add(pieces[number]) : std::nullopt;
    (type ? taken[*type] : others).push_back(number);
  }
  Flags flags{at::zeros({std::ssize(pieces)}, bucket.options().dtype(at::kBool)), {}};
  for (const auto& [type, numbers] : taken) {
    flags.pieces.insert(flags.pieces.end(), numbers.begin(), numbers.end());
  }
  if (jobs) jobs->run(launcher, flags.nonfinite.data_ptr<bool>());
  for (size_t number : others) {
    const Piece& piece = pieces[number];
    move_with_aten(Mode::pack, {&piece, 1}, bucket, scale);
    const at::Tensor is_finite = at::isfinite(bucket.narrow(0, piece.offset, piece.numel)).all();
    flags.nonfinite[std::ssize(flags.pieces)].copy_(is_finite.logical_not());
    flags.pieces.push_back(number);
  }
  return flags;
}

std::optional<Type> type_of(const at::Tensor& tensor) {
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kHalf:
      return Type::f16;
    case at::kBFloat16:
      return Type::bf16;
    case at::kFloat:
      return Type::f32;
    case at::kDouble:
      return Type::f64;
    default:
      return std::nullopt;
  }
}

bool is_fused(c10::Device device) {
  if (!device.is_cuda()) return device.is_cpu();
#ifndef BUCKETRED_CUDA
  if (!cuda_kernels_run_on) return false;
#endif
  static std::mutex mutex;
  static std::map<int, bool> answers;
  const std::lock_guard lock(mutex);
  auto [answer, is_new] = answers.try_emplace(device.index());
  if (is_new) answer->second = cuda_kernels_run_on(device.index());
  return answer->second;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor._is_zerotensor() && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

bool is_dense_in(const at::Tensor& tensor, at::IntArrayRef order) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t expected = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (sizes[*dim] != 1 && strides[*dim] != expected) return false;
    expected *= sizes[*dim];
  }
  return true;
}

c10::DimVector dense_strides(at::IntArrayRef sizes, at::IntArrayRef order) {
  c10::DimVector strides(sizes.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(sizes[*dim], 1);
  }
  return strides;
}

}  // namespace bucketred::kernels
