#include "shard/shard.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "kernels/pack.h"
#include "shard/sharded_param.h"

namespace bucketred {

using Guard = std::lock_guard<std::mutex>;

Shard::Shard(at::Tensor parameter, ShardSpec cut, int rank)
    : cut_(cut), rank_(rank), parameter_(std::move(parameter)), device_(parameter_.device()) {}

void Shard::set_types(at::ScalarType gradient, at::ScalarType wire) {
  uninstall_grad();
  const Guard guard(mutex_);
  type_ = c10::promoteTypes(gradient, wire);
  wire_ = wire;
  device_ = parameter_.device();
  sharded_grad_.reset();
  slice_ = is_held_ ? storage().to(device_, type_) : at::Tensor();
  squares.reset();
}

bool Shard::is_grad_ours() {
  if (!is_installed_ || !parameter_.defined()) return false;
  at::Tensor& gradient = parameter_.mutable_grad();
  if (is_kept && !gradient.is_same(sharded_grad_)) {
    if (gradient.defined()) whole_ = gradient;
    gradient = sharded_grad_;
  }
  return gradient.is_same(sharded_grad_);
}

void Shard::drop() {
  is_held_ = is_installed_ = false;
  whole_.reset();
  factor = 1;
}

void Shard::uninstall_grad() {
  const Guard guard(mutex_);
  if (!is_installed_) return;
  if (!is_grad_ours()) return drop();
  parameter_.mutable_grad() = std::exchange(whole_, at::Tensor());
  is_installed_ = false;
}

void Shard::install_grad(const MakeShardedGrad& make_grad) {
  if (!is_held() || !is_current()) return;
  if (!sharded_grad_.defined()) sharded_grad_ = make_grad(parameter_, shared_from_this());
  const Guard guard(mutex_);
  if (is_installed_ || !sharded_grad_.defined()) return;
  whole_ = std::exchange(parameter_.mutable_grad(), sharded_grad_);
  is_installed_ = true;
}

void Shard::trim() {
  const Guard guard(mutex_);
  if (!is_held_) slice_.reset();
}

void Shard::clear() {
  is_kept = false;
  uninstall_grad();
  const Guard guard(mutex_);
  drop();
  slice_.reset();
}

void Shard::retire() {
  clear();
  sharded_grad_.reset();  // It refers back to this shard.
  parameter_.reset();
}

bool Shard::is_held() {
  const Guard guard(mutex_);
  return is_held_;
}

bool Shard::is_in_grad() {
  const Guard guard(mutex_);
  return is_grad_ours();
}

bool Shard::has_whole_gradient() {
  const Guard guard(mutex_);
  return is_current() && (is_grad_ours() ? whole_ : parameter_.mutable_grad()).defined();
}

std::optional<at::Tensor> Shard::whole() {
  const Guard guard(mutex_);
  return whole_.defined() ? std::optional(whole_) : std::nullopt;
}

void Shard::set_whole(std::optional<at::Tensor> whole) {
  const Guard guard(mutex_);
  whole_ = whole.value_or(at::Tensor());
}

void Shard::ensure_mean(const MakeShardedGrad& make_grad) {
  uninstall_grad();
  if (!expect()) gradient().zero_();
  install_grad(make_grad);
}

const at::Tensor& Shard::storage() {
  if (!slice_.defined() || slice_.device() != device_) {
    const c10::InferenceMode normal_tensors(false);
    const auto options = at::TensorOptions(device_).dtype(type_);
    slice_ = slice_.defined() ? slice_.to(options) : at::empty({stop() - start()}, options);
  }
  return slice_;
}

void Shard::apply_factor() {
  squares.reset();
  if (factor == 1) return;
  if (slice_.defined()) {
    const kernels::Piece all{&storage(), 0, slice_.numel(), {}, 0};
    kernels::move(kernels::Mode::pack, {&all, 1}, slice_, factor);
  }
  factor = 1;
}

bool Shard::expect() {
  const Guard guard(mutex_);
  apply_factor();
  return std::exchange(is_held_, true);
}

at::Tensor Shard::gradient() {
  const Guard guard(mutex_);
  return storage();
}

at::Tensor Shard::gradient_in(const at::Tensor& room, int64_t offset, double scale) {
  const at::Tensor slice = gradient();
  squares.reset();  // Some optimizers write to their gradients.
  if (room.scalar_type() == type_ && scale * factor == 1) return slice;
  const at::Tensor scaled = room.narrow(0, offset, slice.numel());
  const kernels::Piece all{&scaled, 0, slice.numel(), {}, 0};
  kernels::move(kernels::Mode::unpack, {&all, 1}, slice, scale * factor);
  return scaled;
}

at::Tensor Shard::weights() const {
  if (const auto storage = sharded_param_storage(parameter_)) return storage->slice();
  if (!kernels::is_plain(parameter_) || !parameter_.is_contiguous()) {
    return parameter_.variable_data().contiguous().view(-1).slice(0, start(), stop());
  }
  // The same, without four trips through the dispatcher for each small parameter.
  const auto view = parameter_.unsafeGetTensorImpl()->shallow_copy_and_detach(
      /*version_counter=*/0, /*allow_tensor_metadata_change=*/true);
  view->set_sizes_contiguous({stop() - start()});
  view->set_storage_offset(parameter_.storage_offset() + start());
  return at::Tensor(view);
}

void Shard::scale(double by) {
  const Guard guard(mutex_);
  factor *= by;
  const c10::NoGradGuard no_grad;
  if (whole_.defined()) whole_.mul_(by);
}

std::pair<at::Tensor, std::optional<at::Tensor>> Shard::edit() {
  const Guard guard(mutex_);
  apply_factor();
  return {storage(), whole_.defined() ? std::optional(whole_) : std::nullopt};
}

// Two are under way at a time, which makes one cap. Below the floor, all cost is in their number.
std::vector<Shares> ParamGroup::lay_out(std::span<const ShardSpec> cuts,
                                        at::ScalarType type) const {
  constexpr int64_t kSmallestBytes = 64 << 10;
  const auto width = static_cast<int64_t>(c10::elementSize(type));
  return lay_out_shares(cuts, std::max(kSmallestBytes, cap / 2) / width / transport.size());
}

}  // namespace bucketred
