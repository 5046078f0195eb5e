#include "reducer/originals.h"

#include "kernels/pack.h"
#include "reducer/sparse.h"

namespace bucketred {
namespace {

// It stays the same object, with its graph and its version.
void put_back(at::Tensor& gradient, const at::Tensor& values) {
  if (gradient.layout() != at::kStrided) return assign_sparse(gradient, values);
  if (kernels::is_plain(gradient) && Lease::is_one(gradient.storage())) {
    c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
    impl.set_storage_keep_dtype(values.storage());
    impl.set_sizes_and_strides(values.sizes(), values.strides(), values.storage_offset());
  } else if (Slot::can_receive(gradient)) {
    gradient.tensor_data().copy_(values);
  }
}

}  // namespace

void Originals::copy(Slot& slot, const at::Tensor& gradient) {
  entries_.push_back({&slot, gradient, gradient.detach().clone()});
}

void Originals::move_in(Slot& slot, Lease& lease) {
  at::Tensor values = slot.taken.tensor_data();
  lease.move_in(slot.taken);
  entries_.push_back({&slot, slot.taken, std::move(values)});
}

void Originals::copy_leftovers(const Inventory& inventory, Streams& streams) {
  note_leftovers(inventory, streams, /*copies=*/true);
}

void Originals::note_leftovers(const Inventory& inventory, Streams& streams, bool copies) {
  if (std::exchange(has_leftovers_, true)) return;
  for (const auto& slot : inventory.slots()) {
    if (!slot->is_parameter()) continue;
    for (const at::Tensor* left : {&slot->residual, &slot->grad()}) {
      if (!left->defined()) continue;
      if (slot->taken.defined()) {
        entries_.push_back({slot.get(), {}, *left});
      } else if (copies) {
        streams.join(slot->tensor.device());
        Streams::use(*left);
        copy(*slot, *left);
      } else {
        entries_.push_back({slot.get(), *left, {}});
      }
    }
  }
}

void Originals::restore(const Inventory& inventory, Streams& streams) {
  note_leftovers(inventory, streams, /*copies=*/false);
  for (const auto& slot : inventory.slots()) {
    if (slot->is_parameter()) slot->grad().reset();
    slot->end_round();
  }
  for (auto& [slot, gradient, values] : entries_) {
    streams.join(slot->tensor.device());
    Streams::use(values);
    if (!gradient.defined()) {
      slot->grad().tensor_data().add_(values);
      continue;
    }
    if (values.defined()) put_back(gradient, values);
    slot->grad() = std::move(gradient);
  }
  clear();
}

void Originals::clear() {
  entries_.clear();
  has_leftovers_ = false;
}

}  // namespace bucketred
