#include "reducer/slot_table.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace bucketred {

SlotTable::SlotTable(std::unique_ptr<ModuleCallbacks> callbacks, Slot::OnArrival on_arrival)
    : callbacks_(std::move(callbacks)),
      on_arrival_(std::make_shared<Slot::OnArrival>(std::move(on_arrival))) {}

std::shared_ptr<Slot> SlotTable::make_slot(NamedTensor entry) const {
  auto slot = std::make_shared<Slot>(std::move(entry), on_arrival_);
  const bool can_arrive = slot->is_parameter() || slot->descriptor.role == Role::sharded;
  if (can_arrive && slot->tensor.defined()) {
    slot->grad_hook.emplace(slot->tensor, slot->is_parameter(), slot);
  }
  return slot;
}

void SlotTable::anticipate(const std::string& place, const std::vector<at::Tensor>& parameters) {
  auto& slots = anticipated_[place];
  slots.clear();
  for (const at::Tensor& parameter : parameters) {
    // In this role a slot reports arrivals, and leaves the gradient alone.
    slots.push_back(make_slot({"", Role::sharded, parameter, false, false}));
  }
}

void SlotTable::refresh() {
  if (!callbacks_) return;
  anticipated_.clear();
  autograd::GradHook::repair_all();
  std::optional<Listing> listing = callbacks_->scan();
  if (!listing) listing = std::move(unread_);
  unread_.reset();
  if (listing) relist(std::move(*listing));
  if (inspect() || listing) match_roster();
}

void SlotTable::refresh_buffers() {
  const auto is_buffer = [](const auto& slot) { return slot->descriptor.role == Role::buffer; };
  if (!callbacks_ || (roster_.buffers.empty() && !changed_)) return;
  std::unordered_map<std::string_view, at::Tensor> current;
  if (std::optional<Listing> listing = callbacks_->scan()) {
    unread_ = std::move(listing);
    for (const NamedTensor& entry : unread_->entries) {
      if (entry.role == Role::buffer) current.emplace(entry.name, entry.tensor);
    }
  }
  bool any = false;
  for (const auto& slot : slots_) {
    if (!is_buffer(slot)) continue;
    if (const auto found = current.find(slot->name()); found != current.end()) {
      slot->tensor = found->second;
    }
    any |= slot->inspect(route_);
  }
  changed_ |= any;
  if (any) match_roster();
}

// A parameter keeps its slot while it is the same tensor, and a buffer while it has the same name.
void SlotTable::relist(Listing listing) {
  std::unordered_map<const void*, std::shared_ptr<Slot>> by_tensor;
  std::unordered_map<std::string, std::shared_ptr<Slot>> by_name;
  for (const auto& slot : slots_) {
    if (slot->is_parameter()) {
      by_tensor.emplace(slot->tensor.unsafeGetTensorImpl(), slot);
    } else {
      by_name.emplace(slot->name(), slot);
    }
  }

  std::vector<std::shared_ptr<Slot>> slots;
  has_sharded_ = false;
  for (NamedTensor& entry : listing.entries) {
    const bool is_parameter = entry.role == Role::parameter;
    if (!is_parameter && caches_.contains(entry.name)) continue;
    has_sharded_ |= entry.role == Role::sharded;
    auto slot = is_parameter ? std::move(by_tensor[entry.tensor.unsafeGetTensorImpl()])
                             : std::move(by_name[entry.name]);
    const bool is_same = slot && slot->descriptor.role == entry.role &&
                         (entry.role != Role::sharded || slot->tensor.is_same(entry.tensor));
    // Parameters come first, and their order is that of the roster.
    const size_t position = slots.size();
    const bool is_changed = !is_same || slot->name() != entry.name || position >= slots_.size() ||
                            slots_[position] != slot;
    changed_ |= is_changed;
    parameters_changed_ |= is_changed && is_parameter;
    if (is_same) {
      slot->descriptor.name = std::move(entry.name);
      slot->tensor = std::move(entry.tensor);
      slot->lazy = entry.lazy;
      slot->expects_sparse = entry.expects_sparse;
    } else {
      slot = make_slot(std::move(entry));
    }
    slots.push_back(std::move(slot));
  }

  const auto is_left = [](const auto& pair) { return pair.second != nullptr; };
  parameters_changed_ |= std::ranges::any_of(by_tensor, is_left);
  changed_ |= parameters_changed_ || std::ranges::any_of(by_name, is_left);
  for (const auto& slot : slots_) slot->index.reset();
  slots_ = std::move(slots);
  communicates_ = listing.communicates;
}

bool SlotTable::inspect() {
  bool any = false;
  for (size_t at = 0; at < slots_.size(); ++at) {
    prefetch_beyond(slots_, at);
    if (!slots_[at]->inspect(route_)) continue;
    any = changed_ = true;
    parameters_changed_ |= slots_[at]->is_parameter();
  }
  return any;
}

void SlotTable::match_roster() {
  std::vector<c10::Device> devices;
  std::unordered_map<std::string_view, Slot*> parameters, buffers;
  for (const auto& slot : slots_) {
    slot->index.reset();
    if (slot->descriptor.role == Role::sharded) continue;
    slot->number_device(devices);
    (slot->is_parameter() ? parameters : buffers).emplace(slot->name(), slot.get());
  }

  const auto match = [](auto& by_name, const std::vector<RosterEntry>& listed) {
    std::vector<Slot*> matched;
    for (const RosterEntry& agreed : listed) {
      Slot* slot = by_name[agreed.name];
      matched.push_back(slot && slot->descriptor.fits(agreed) ? slot : nullptr);
    }
    return matched;
  };
  parameters_ = match(parameters, roster_.parameters);
  buffers_ = match(buffers, roster_.buffers);
  for (Index index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index]) parameters_[index]->index = index;
  }
}

Roster SlotTable::negotiate(ControlChannel& channel) {
  std::vector<Descriptor> descriptors;
  for (const auto& slot : slots_) {
    slot->descriptor.trainable = slot->is_parameter() && slot->tensor.requires_grad();
    descriptors.push_back(slot->descriptor);
    descriptors.back().lazy |= slot->is_parameter() && slot->lacks_value;
  }
  Roster roster = make_roster(
      all_gather_bytes_by_label(channel, {"the comparison of parameters"}, encode(descriptors)));
  std::unordered_map<int, int> by_label;
  for (int rank = 0; rank < channel.size(); ++rank) by_label[channel.label(rank)] = rank;
  for (auto* listed : {&roster.parameters, &roster.buffers}) {
    for (RosterEntry& agreed : *listed) agreed.source = by_label.at(agreed.source);
  }

  // Another rank's forward has made what is still lazy here.
  std::unordered_map<std::string_view, Slot*> lazy;
  for (const auto& slot : slots_) {
    if (slot->lazy) lazy.emplace(slot->name(), slot.get());
  }
  for (const auto* listed : {&roster.parameters, &roster.buffers}) {
    for (const RosterEntry& agreed : *listed) {
      const auto found = lazy.find(agreed.name);
      if (agreed.lazy || found == lazy.end()) continue;
      callbacks_->materialize(agreed.name, agreed.shape);
      found->second->lazy = false;
      found->second->inspect(route_);
      found->second->lacks_value = true;
    }
  }
  if (!lazy.empty()) match_roster();
  return roster;
}

void SlotTable::adopt(Roster roster) {
  roster_ = std::move(roster);
  ++roster_version_;
  caches_.insert(roster_.uneven.begin(), roster_.uneven.end());
  std::erase_if(slots_, [&](const auto& slot) {
    return !slot->is_parameter() && caches_.contains(slot->name());
  });
  match_roster();
}

void SlotTable::forget_roster() {
  adopt({});
  changed_ = parameters_changed_ = true;
}

void SlotTable::mark_synced() {
  changed_ = parameters_changed_ = false;
  for (const auto& slot : slots_) slot->descriptor.fresh = false;
  const auto is_cache = [](const Descriptor& d) { return d.role == Role::cache; };
  const size_t dropped =
      std::erase_if(slots_, [&](const auto& slot) { return is_cache(slot->descriptor); }) +
      std::erase_if(roster_.buffers, is_cache);
  if (dropped > 0) match_roster();
}

void SlotTable::close() {
  for (const auto& slot : slots_) slot->index.reset();
  slots_.clear();
  anticipated_.clear();
  unread_.reset();
  match_roster();
  callbacks_.reset();
}

}  // namespace bucketred
