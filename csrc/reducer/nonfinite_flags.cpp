#include "reducer/nonfinite_flags.h"

#include <ATen/ops/isfinite.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace bucketred {

void NonfiniteFlags::inspect_sparse(const Slot& slot) {
  if (!is_on_ || !slot.grad().defined()) return;
  const at::Tensor& gradient = slot.grad();
  const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient.values();
  add(at::isfinite(values).all().logical_not().view(1), {&slot});
}

void NonfiniteFlags::add(at::Tensor flags, std::vector<Source> sources) {
  const c10::Device device = flags.device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const std::lock_guard lock(mutex_);
  readings_.push_back({std::move(flags), std::move(sources), stream});
}

std::vector<const Slot*> NonfiniteFlags::flagged(const SlotTable& slot_table) {
  std::unordered_set<Source> raised;
  for (const std::lock_guard lock(mutex_); const Reading& reading : readings_) {
    const c10::StreamGuard on_its_stream(reading.stream);
    const at::Tensor flags = reading.flags.cpu();
    for (size_t number = 0; number < reading.sources.size(); ++number) {
      if (flags.const_data_ptr<bool>()[number]) raised.insert(reading.sources[number]);
    }
  }
  raised.erase(nullptr);
  const auto position = [&](const Slot* slot) {
    const auto found = arrivals_.find(slot);
    return found == arrivals_.end() ? arrivals_.size() : found->second;
  };
  std::vector<const Slot*> slots;
  for (const auto& slot : slot_table.slots()) {
    if (raised.contains(slot.get()) ||
        raised.contains(dynamic_cast<Source>(slot->engine_state.get()))) {
      slots.push_back(slot.get());
    }
  }
  std::ranges::stable_sort(slots, {}, position);
  return slots;
}

void NonfiniteFlags::end_round() {
  if (!is_on_) return;
  arrivals_.clear();
  const std::lock_guard lock(mutex_);
  readings_.clear();
}

}  // namespace bucketred
