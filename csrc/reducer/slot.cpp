#include "reducer/slot.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "autograd/compat.h"
#include "kernels/pack.h"

namespace bucketred {
namespace {

std::string name_of(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

// Autograd gives a gradient the strides of its parameter if those have no gaps or overlaps.
bool dictates_strides(const at::Tensor& parameter) {
  return parameter.layout() == at::kStrided && parameter.is_non_overlapping_and_dense();
}

std::vector<int64_t> element_order(const at::Tensor& tensor) {
  std::vector<int64_t> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (dictates_strides(tensor) && !tensor.is_contiguous()) {
    std::ranges::stable_sort(order, std::greater<>(),
                             [&](int64_t dim) { return tensor.stride(dim); });
  }
  return order;
}

}  // namespace

Slot::Slot(NamedTensor entry, std::shared_ptr<const OnArrival> on_arrival)
    : tensor(std::move(entry.tensor)),
      lazy(entry.lazy),
      expects_sparse(entry.expects_sparse),
      is_wrapper(entry.is_wrapper),
      on_arrival_(std::move(on_arrival)) {
  descriptor.name = std::move(entry.name);
  descriptor.role = entry.role;
  if (entry.role == Role::parameter) grad_ = &tensor.mutable_grad();
  descriptor.fresh = is_parameter();
}

void Slot::prefetch_tensor() const {
  bucketred::prefetch(tensor.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
  if (grad_hook) grad_hook->prefetch_autograd();
}

// A parameter may ask for gradients of another dtype than its own, or accept any.
at::ScalarType Slot::gradient_type() const {
  const at::ScalarType type = tensor.scalar_type();
  if (!(tensor.is_floating_point() || tensor.is_complex())) return type;
  return autograd::gradient_type_of(tensor).value_or(at::toOpMathType(type));
}

at::ScalarType Slot::exact_type() const {
  const at::ScalarType type = gradient_type();
  const bool can_sum =
      c10::isComplexType(type) || (c10::isFloatingType(type) && c10::elementSize(type) > 1);
  return can_sum ? type : at::kFloat;
}

bool Slot::inspect(const Route& route) {
  if (!is_parameter() && descriptor.role == Role::sharded) return false;

  const c10::Layout layout = tensor.layout();
  const bool strided = layout == at::kStrided;
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = strided ? tensor.strides() : at::IntArrayRef();
  const at::ScalarType type = tensor.scalar_type();
  const at::ScalarType gradient = is_parameter() ? gradient_type() : type;
  // Two wrappers cannot both take a gradient, so each settles it in turn: a mean of means.
  const bool unbucketed = expects_sparse || !strided || (grad_hook && grad_hook->is_shared(tensor));
  if (inspected_ && kernels::are_same(sizes, inspected_->sizes) &&
      kernels::are_same(strides, inspected_->strides) && type == inspected_->type &&
      gradient == inspected_->gradient_type && tensor.device() == inspected_->device &&
      layout == inspected_->layout && unbucketed == inspected_->unbucketed &&
      lazy == inspected_->lazy && (route == inspected_->route || !is_parameter())) {
    return false;
  }

  // A resized parameter has new values, which each rank may have drawn for itself.
  const bool resized = is_parameter() && sizes != descriptor.shape;
  descriptor.fresh |= inspected_ && (resized || descriptor.lazy);
  inspected_ = Inspected{c10::DimVector(sizes),
                         c10::DimVector(strides),
                         type,
                         gradient,
                         tensor.device(),
                         layout,
                         unbucketed,
                         lazy,
                         route};
  descriptor.shape = sizes.vec();
  descriptor.dtype = name_of(type);
  if (gradient != type) descriptor.dtype += " with " + name_of(gradient) + " gradients";
  descriptor.layout = c10::str(layout);
  descriptor.device = c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true);
  if (is_parameter()) {
    const at::ScalarType wire = route.wire && !tensor.is_complex() ? *route.wire : exact_type();
    descriptor.route = route.hooked ? "by a comm hook" : "in " + name_of(wire);
    descriptor.wire_type = static_cast<int32_t>(wire);
    descriptor.wire_bytes = static_cast<int32_t>(c10::elementSize(wire));
  }
  descriptor.order = element_order(tensor);
  descriptor.lazy = lazy;
  descriptor.unbucketed = unbucketed;
  return true;
}

void Slot::number_device(std::vector<c10::Device>& seen) {
  const c10::Device device = tensor.device();
  auto known = std::ranges::find(seen, device);
  if (known == seen.end()) known = seen.insert(known, device);
  descriptor.device_slot = static_cast<int32_t>(
      std::ranges::count(seen.begin(), known, device.type(), &c10::Device::type));
}

bool Slot::can_pack() const {
  const at::Tensor& gradient = grad();
  return gradient.defined() && inspected_ && !inspected_->unbucketed &&
         gradient.layout() == at::kStrided &&
         kernels::are_same(gradient.sizes(), inspected_->sizes);
}

void Slot::check_shape(const at::Tensor& gradient) const {
  if (gradient.sizes() == descriptor.shape) return;
  throw Error(Error::Kind::mismatch, name() + " has shape " + name_shape(descriptor.shape) +
                                         ", but its .grad has shape " +
                                         name_shape(gradient.sizes().vec()) +
                                         ". Set .grad to None when you resize a parameter");
}

void Slot::take() {
  taken = std::exchange(grad(), at::Tensor());
  if (!can_receive(taken)) taken = new_gradient().copy_(taken.detach());
}

bool Slot::can_receive(const at::Tensor& gradient) {
  return gradient.defined() && gradient.layout() == at::kStrided && !gradient._is_zerotensor() &&
         at::has_internal_overlap(gradient) != at::MemOverlap::Yes;
}

void Slot::before_accumulate() {
  if (engine_state) engine_state->before_accumulate();
}

void Slot::note_arrival(const at::Tensor& incoming) {
  const at::Tensor& gradient = grad();
  if (!gradient.defined()) return;
  if (!taken.defined()) {
    made_by_autograd |= incoming.defined() && kernels::is_plain(gradient) &&
                        kernels::is_plain(incoming) &&
                        gradient.storage().is_alias_of(incoming.storage());
  } else if (gradient.scalar_type() == at::kHalf) {
    // Late arrivals alone could overflow fp16 where the whole gradient does not.
    gather_residual();
  }
}

void Slot::gather_residual() {
  const at::Tensor late = std::exchange(grad(), at::Tensor());
  if (!late.defined()) return;
  if (!residual.defined()) {
    residual = late;
    return;
  }
  const c10::NoGradGuard no_grad;
  residual = residual.to_dense().to(at::toOpMathType(late.scalar_type())).add(late.to_dense());
}

void Slot::give_back(at::Tensor mean) {
  gather_residual();
  grad() = std::move(mean);
  holds_mean = true;
}

at::Tensor Slot::new_gradient() const {
  const auto options = at::TensorOptions(tensor.device()).dtype(gradient_type());
  return dictates_strides(tensor) ? at::empty_strided(tensor.sizes(), tensor.strides(), options)
                                  : at::empty(tensor.sizes(), options);
}

void Slot::end_round() {
  taken.reset();
  residual.reset();
  is_in_bucket = holds_mean = made_by_autograd = false;
  if (user_keeps_gradients_) user_keeps_gradients_ = view_backoff_.count_round();
}

void Slot::note_unarrived_gradient() {
  if (grad().defined()) unarrived_.emplace(grad().getIntrusivePtr());
}

bool Slot::holds_old_gradient() const {
  const at::Tensor& gradient = taken.defined() ? taken : grad();
  return !has_arrived && unarrived_ &&
         unarrived_->_unsafe_get_target() == gradient.unsafeGetTensorImpl();
}

void Slot::note_kept(const c10::Storage& bucket_view) {
  user_keeps_gradients_ = true;
  view_backoff_.note_kept(bucket_view);
}

void Slot::pin_gradients() {
  user_keeps_gradients_ = true;
  view_backoff_.make_permanent();
}

}  // namespace bucketred
