#include "reducer/originals.h"

#include "kernels/pack.h"
#include "reducer/sparse.h"

namespace bucketred {
namespace {

// It stays the same object, with its graph and its version.
void put_back(at::Tensor& gradient, const at::Tensor& values) {
  if (gradient.layout() != at::kStrided) return assign_sparse(gradient, values);
  if (kernels::is_plain(gradient) && BucketView::is_view_storage(gradient.storage())) {
    c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
    impl.set_storage_keep_dtype(values.storage());
    impl.set_sizes_and_strides(values.sizes(), values.strides(), values.storage_offset());
  } else if (Slot::can_receive(gradient)) {
    gradient.tensor_data().copy_(values);
  }
}

}  // namespace

void Originals::copy(Slot& slot, const at::Tensor& gradient) {
  saved_.push_back({&slot, gradient, gradient.detach().clone()});
}

void Originals::share(Slot& slot) {
  const auto is_it = [&](const Saved& saved) { return saved.gradient.is_same(slot.taken); };
  const auto found = std::ranges::find_if(saved_, is_it);
  if (found == saved_.end()) return copy(slot, slot.taken);
  at::Tensor values = found->values;
  saved_.push_back({&slot, slot.taken, std::move(values)});
}

void Originals::find_in(Slot& slot, const at::Tensor& terms, const at::Tensor& sums,
                        const Member& member) {
  saved_.push_back({&slot, slot.taken, terms, member, sums});
}

void Originals::keep(Slot& slot, at::Tensor old) {
  saved_.push_back({&slot, slot.taken, std::move(old)});
}

void Originals::copy_leftovers(const SlotTable& slot_table, Streams& streams,
                               const Transport& transport) {
  if (!abandoned_.empty() && !transport.can_reuse_retired_memory()) abandoned_.clear();
  const size_t first = saved_.size();
  note_leftovers(slot_table);
  for (Saved& saved : std::span(saved_).subspan(first)) {
    if (saved.values.defined()) continue;
    streams.join(saved.slot->tensor.device());
    Streams::use(saved.gradient);
    const auto place = abandoned_.extract(saved.slot);
    const at::Tensor values = saved.gradient.detach();
    saved.values = place ? place.mapped().copy_(values) : values.clone();
  }
}

void Originals::note_leftovers(const SlotTable& slot_table) {
  if (std::exchange(has_leftovers_, true)) return;
  for (const auto& slot : slot_table.slots()) {
    if (!slot->is_parameter()) continue;
    for (const at::Tensor* left : {&slot->residual, &slot->grad()}) {
      if (!left->defined()) continue;
      const bool is_late = slot->taken.defined();
      saved_.push_back(is_late ? Saved{slot.get(), {}, *left} : Saved{slot.get(), *left, {}});
    }
  }
}

void Originals::restore(const SlotTable& slot_table, Streams& streams) {
  note_leftovers(slot_table);
  for (const auto& slot : slot_table.slots()) {
    if (slot->is_parameter()) slot->grad().reset();
    slot->end_round();
  }
  for (auto& [slot, gradient, values, member, sums] : saved_) {
    streams.join(slot->tensor.device());
    Streams::use(values);
    if (!gradient.defined()) {
      slot->grad().tensor_data().add_(values);
      continue;
    }
    if (member) {
      values = BucketView(values, *member).tensor_like(gradient);
      abandoned_[slot] = BucketView(sums, *member).tensor_like(gradient);
    }
    if (values.defined()) put_back(gradient, values);
    slot->grad() = std::move(gradient);
  }
  saved_.clear();
  has_leftovers_ = false;
}

void Originals::clear() {
  abandoned_.clear();
  saved_.clear();
  has_leftovers_ = false;
}

}  // namespace bucketred
