#include "replicate/hook_buckets.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims.h>
#include <ATen/ops/empty.h>

#include <bit>

#include "reducer/sparse.h"

namespace bucketred {
namespace {

// Hooks take a bucket's gradients to be row-major, whatever the strides of their parameters.
void add_row_major(Packer& packer, const Member& member, const Slot& slot) {
  packer.add(slot.grad(), {member.offset, member.numel}, Packer::row_major(slot.tensor.dim()),
             &slot);
}

}  // namespace

void HookBuckets::lay_out() {
  const std::vector<RosterEntry>& parameters = context_.slot_table.roster().parameters;
  std::vector<Index> dense, unbucketed;
  for (auto index = static_cast<Index>(parameters.size()); index-- > 0;) {
    const RosterEntry& agreed = parameters[index];
    if (agreed.lazy || !(agreed.trainable || is_used_[index] || members_.contains(agreed.name))) {
      continue;
    }
    members_.insert(agreed.name);
    (agreed.unbucketed ? unbucketed : dense).push_back(index);
  }
  layouts_.clear();
  for (BucketPlan& plan : make_plan(parameters, dense, {}, context_.options.caps).buckets) {
    int64_t end = 0;
    for (Member& member : plan.members) member.offset = std::exchange(end, end + member.numel);
    layouts_.push_back({{std::move(plan.members), end}, false});
  }
  for (Index index : unbucketed) {
    const int64_t numel = parameters[index].numel();
    layouts_.push_back({{{{index, 0, numel}}, numel}, true});
  }

  std::string signature;
  for (const Layout& layout : layouts_) {
    for (const Member& member : layout.plan.members) {
      const RosterEntry& agreed = parameters[member.index];
      signature += agreed.name + name_shape(agreed.shape) + agreed.dtype + agreed.device;
    }
    signature += '\n';
  }
  has_changed_ |= !signature_.empty() && signature != signature_;
  signature_ = std::move(signature);
  is_current_ = true;
}

// A bucket is sparse if all the gradients in it are, alike. With none, it stays what it was.
void HookBuckets::agree_on_sparsity() {
  constexpr int64_t kDense = 63;
  std::vector<uint64_t> kinds;
  for (const Layout& layout : layouts_) {
    if (!layout.may_be_sparse) continue;
    const at::Tensor& gradient = slot_of(layout.plan.members.front()).grad();
    const bool is_sparse = gradient.defined() && gradient.layout() != at::kStrided;
    const int64_t kind = is_sparse ? gradient.dim() - gradient.dense_dim() : kDense;
    kinds.push_back(uint64_t{gradient.defined()} << std::min(kind, kDense));
  }
  context_.transport.channel().all_reduce_or({"the layout of a comm hook's buckets"}, kinds);
  auto next = kinds.begin();
  for (Layout& layout : layouts_) {
    const uint64_t merged = layout.may_be_sparse ? *next++ : 0;
    if (merged == 0) continue;
    const int64_t kind = std::has_single_bit(merged) ? std::countr_zero(merged) : kDense;
    layout.sparse_dims = kind == kDense ? std::nullopt : std::optional(kind);
  }
}

void HookBuckets::pack(const Section& section) {
  const uint64_t version = context_.slot_table.roster_version();
  if (std::exchange(roster_version_, version) != version) is_current_ = false;
  const std::vector<RosterEntry>& parameters = context_.slot_table.roster().parameters;
  is_used_.resize(parameters.size());
  for (Index index = 0; index < parameters.size(); ++index) {
    is_used_[index] = section.is_used(index);
    const RosterEntry& agreed = parameters[index];
    if (is_used_[index] && !agreed.trainable) is_current_ &= members_.contains(agreed.name);
  }
  if (!is_current_) lay_out();
  agree_on_sparsity();

  discard();
  bytes_ = 0;
  context_.memory.attempt([&] {
    for (const Layout& layout : layouts_) {
      const at::Tensor& buffer = packed_.emplace_back(pack_one(layout)).buffer;
      bytes_ += (buffer.is_sparse() ? buffer._values() : buffer).nbytes();
      if (buffer.is_sparse()) continue;
      // After the hook it would be too late to tell the other ranks that there is no memory.
      for (const Member& member : layout.plan.members) {
        const Slot& slot = slot_of(member);
        if (!is_used_[member.index] || Slot::can_receive(slot.grad())) continue;
        reserved_[member.index] = slot.new_gradient();
      }
    }
  });
  context_.counts.bytes_sent += bytes_;
}

// The memory is the hook's to keep or resize, so it is new in every round.
HookBucket HookBuckets::pack_one(const Layout& layout) const {
  const Slot& first = slot_of(layout.plan.members.front());
  const auto options = at::TensorOptions(first.tensor.device()).dtype(first.exact_type());
  context_.streams.join(first.tensor.device());
  HookBucket bucket;
  for (const Member& member : layout.plan.members)
    bucket.parameters.push_back(slot_of(member).tensor);
  if (const std::optional<int64_t> dims = layout.sparse_dims) {
    const at::Tensor& gradient = first.grad();
    Streams::use(gradient);
    context_.nonfinite.inspect_sparse(first);
    bucket.buffer = gradient.defined() ? gradient.detach().to_sparse().clone()
                                       : at::_sparse_coo_tensor_with_dims(
                                             *dims, first.tensor.dim() - *dims,
                                             first.tensor.sizes(), options.layout(at::kSparse));
    return bucket;
  }

  bucket.buffer = at::empty({layout.plan.numel}, options);
  Packer packer(bucket.buffer, {}, context_.nonfinite.flag_sink());
  for (const Member& member : layout.plan.members) add_row_major(packer, member, slot_of(member));
  packer.pack();
  return bucket;
}

void HookBuckets::run(const CommHook& hook) {
  if (packed_.empty()) return;
  const std::vector<at::Tensor> results =
      hook(std::exchange(packed_, {}), std::exchange(has_changed_, false));
  for (size_t number = 0; number < results.size(); ++number) {
    unpack(layouts_.at(number), results[number]);
  }
  reserved_.clear();
}

void HookBuckets::unpack(const Layout& layout, const at::Tensor& result) const {
  Streams::use(result);
  Packer packer(result);
  for (const Member& member : layout.plan.members) {
    if (!is_used_[member.index]) continue;
    const Slot& slot = slot_of(member);
    at::Tensor& gradient = slot.grad();
    if (result.is_sparse()) {
      const at::Layout wanted = slot.tensor.layout();
      return assign_sparse(gradient, wanted == at::kStrided ? result : result.to_sparse(wanted));
    }
    if (!Slot::can_receive(gradient)) {
      const auto reserved = reserved_.find(member.index);
      gradient = reserved == reserved_.end() ? slot.new_gradient() : reserved->second;
    }
    add_row_major(packer, member, slot);
  }
  packer.unpack();
}

}  // namespace bucketred
