#include "reducer/reducer.h"

#include <atomic>

#include "reducer/group_state.h"

namespace bucketred {

using Flag = Section::Flag;

namespace {

double seconds(std::chrono::duration<double> span) { return span.count(); }

// Without a `source`, each tensor has that of the roster.
std::vector<ValueSync::Item> buffers_of(const SlotTable& slot_table, std::optional<int> source) {
  std::vector<ValueSync::Item> items;
  const std::vector<RosterEntry>& buffers = slot_table.roster().buffers;
  for (size_t number = 0; number < buffers.size(); ++number) {
    items.push_back(
        {&slot_table.buffer(number), &buffers[number], source.value_or(buffers[number].source)});
  }
  return items;
}

std::vector<ValueSync::Item> tensors_of(const SlotTable& slot_table, std::optional<int> source) {
  std::vector<ValueSync::Item> items = buffers_of(slot_table, source);
  const std::vector<RosterEntry>& parameters = slot_table.roster().parameters;
  for (Index index = 0; index < parameters.size(); ++index) {
    const RosterEntry& agreed = parameters[index];
    items.push_back({slot_table.parameter(index), &agreed, source.value_or(agreed.source)});
  }
  return items;
}

}  // namespace

Reducer::Reducer(GroupState& group, std::unique_ptr<ModuleCallbacks> callbacks, Options options,
                 Slot::OnArrival on_arrival)
    : options_(std::move(options)),
      process_(group.process),
      transport_(group.mesh.transport(options_.placement.reduced_over(), options_.shared_memory)),
      slot_table_(std::move(callbacks), std::move(on_arrival)),
      context_{slot_table_,       options_,
               transport_,        streams_,
               nonfinite_,        memory_,
               group.join_status, group.membership->survives_loss() ? &originals_ : nullptr,
               record_.counts,    backward_ended_,
               observers_,        warnings_,
               after_round_},
      slices_(context_, group.mesh) {}

void Reducer::start() {
  slot_table_.refresh();
  for (const auto& slot : slot_table_.slots()) {
    slot->descriptor.fresh = options_.fresh.contains(slot->name());
  }
  adopt(slot_table_.negotiate(channel()));
  slices_.place(/*is_start=*/true);
  rebuild();
  if (options_.sync_at_start) {
    sync(tensors_of(slot_table_, std::nullopt));
  } else {
    sync_new_values();
  }
  slices_.sync_values();
  memory_.check("Free some, and wrap the module again.");
  slot_table_.mark_synced();
}

void Reducer::sync_values(int source, std::span<const int> slice_sources) {
  slot_table_.refresh();
  uint64_t changed[] = {slices_.refresh() || slot_table_.changed(),
                        slot_table_.parameters_changed()};
  channel().all_reduce_or({"the sync of weights and buffers"}, changed);
  if (changed[0]) {
    slices_.place(/*is_start=*/false);
    adopt(slot_table_.negotiate(channel()));
  }
  slices_.sync_values(slice_sources);
  if (changed[1]) replan_for_roster();
  std::vector<ValueSync::Item> items = tensors_of(slot_table_, source);
  // A tensor that `source` has just been given a shape for has no value there.
  std::vector<uint64_t> lacks_value(changed[0] ? items.size() : 0);
  for (size_t number = 0; number < lacks_value.size(); ++number) {
    lacks_value[number] = std::exchange(items[number].slot->lacks_value, false);
  }
  channel().all_reduce_or({"the search for parameters without values"}, lacks_value);
  for (size_t number = 0; number < lacks_value.size(); ++number) {
    if (lacks_value[number]) items[number].source = items[number].agreed->source;
  }
  sync(std::move(items));
  std::exchange(memory_, {}).check("The ranks' weights may differ: wrap the module again.");
  slot_table_.mark_synced();
}

// It does nothing if some rank has no memory for it.
std::vector<size_t> Reducer::sync(std::vector<ValueSync::Item> items) {
  if (items.empty()) return {};
  std::optional<ValueSync> values;
  memory_.attempt([&] { values.emplace(std::move(items), transport_, memory_); });
  if (!memory_.agree(channel())) return {};
  values->launch();
  return values->finish();
}

void Reducer::close() {
  buffers_.reset();
  originals_.clear();
  slot_table_.close();
  engine_->release(Engine::Release::module);
}

void Reducer::adopt(Roster roster) {
  for (const auto& observer : observers_) observer->on_roster(roster);
  slot_table_.adopt(std::move(roster));
  roster_changed_ = true;
}

void Reducer::rebuild() {
  devices_.clear();
  for (Index index = 0; index < size(); ++index) {
    const c10::Device device = slot_table_.parameter(index)->tensor.device();
    if (std::ranges::find(devices_, device) == devices_.end()) devices_.push_back(device);
  }
  ordered_ = on_device_ = false;
  for (const c10::Device device : devices_) {
    // NCCL starts up in its first collective, and blocks for that. Not in the middle of backward.
    at::Tensor zero;
    memory_.attempt([&] { zero = transport_.allocate(1, at::kFloat, device).zero_(); });
    if (memory_.agree(channel())) transport_.all_reduce(zero).wait();
    ordered_ |= transport_.is_ordered(device);
    on_device_ |= !device.is_cpu();
    static std::atomic<bool> warned = false;
    if (!kernels::is_fused(device) && !warned.exchange(true)) {
      warnings_.push_back("This build of bucketred has no kernels for " + device.str() +
                          ", so it packs gradients with ATen's foreach operations, which is "
                          "slower. " +
                          process_.why_no_kernels(device));
    }
  }
  engine_->rebuild();
}

void Reducer::replan_for_roster() {
  rebuild();
  for (const auto& observer : observers_) observer->on_replan({});
}

bool Reducer::needs_round() {
  slot_table_.refresh();
  return slot_table_.changed() || owes_buffers_ || engine_->needs_round();
}

bool Reducer::is_accumulating() const {
  return std::ranges::any_of(slot_table_.slots(), [](const auto& slot) {
    return slot->has_arrived && slot->grad().defined();
  });
}

bool Reducer::will_accumulate(const autograd::Task& task) const {
  return std::ranges::any_of(slot_table_.slots(), [&](const auto& slot) {
    return slot->grad_hook && task.will_accumulate(slot->tensor);
  });
}

void Reducer::begin_round() {
  if (began_) return;
  began_ = Clock::now();
  // A backward that fails may end on another stream, while this one still reads the last means.
  for (const c10::Device device : devices_) streams_.note(device);
  slot_table_.refresh();
  record_.check_seconds = seconds(Clock::now() - *began_);
  engine_->begin_round();
}

bool Reducer::on_gradient(Slot& slot, const at::Tensor& incoming, const Engine::Arrival& arrival) {
  if (!slot.is_parameter()) return arrival.round && engine_->on_gradient(slot, arrival);
  slot.has_arrived = true;
  streams_.note(slot.tensor.device());
  if (slot.taken.defined()) streams_.join(slot.tensor.device());
  slot.note_arrival(incoming);
  nonfinite_.note_arrival(slot);
  if (arrival.round) {
    ++record_.counts.arrivals;
    ++slot.arrivals;
  }
  const bool has_filled = engine_->on_gradient(slot, arrival);
  // By the next round, the user may have taken a view of a local gradient.
  if (!arrival.round) slot.made_by_autograd = false;
  return has_filled;
}

void Reducer::end_backward() {
  if (!backward_ended_) backward_ended_ = Clock::now();
}

void Reducer::report(Section section) {
  engine_->report(section);
  for (const auto& observer : observers_) observer->before_ledger(section, part.has_backward);
  slot_table_.refresh_buffers();
  section.set(Flag::changed, slices_.refresh() || slot_table_.changed());
  section.set(Flag::parameters_changed, slot_table_.parameters_changed());
  buffers_.reset();
  if (slot_table_.changed() || is_closed()) return;
  buffers_.emplace(buffers_of(slot_table_, context_.join_status.buffer_source), transport_,
                   memory_);
  section.set(Flag::allocates, buffers_->has_sparse());
}

void Reducer::keep_originals() {
  if (!context_.originals) return;
  memory_.attempt([&] { originals_.copy_leftovers(slot_table_, streams_, transport_); });
}

void Reducer::complete(const Section& section, bool is_final, double seconds_waited) {
  seconds_waited += engine_->status().seconds_held_up;
  for (const auto& observer : observers_) observer->after_ledger(section, is_final, seconds_waited);
  engine_->review(section);
  owes_buffers_ = !is_final && !slot_table_.roster().buffers.empty();
  if (section.has(Flag::changed)) {
    buffers_.reset();
    slices_.place(/*is_start=*/false);
    Roster roster = slot_table_.negotiate(channel());
    engine_->hand_back(section);  // While the old roster says whose gradients the buckets hold.
    adopt(std::move(roster));
    sync(buffers_of(slot_table_, context_.join_status.buffer_source));
  } else {
    if (is_final) buffers_->launch();
    engine_->hand_back(section);
    buffers_->finish();
    buffers_.reset();
  }

  engine_->settle(section);
  if (section.has(Flag::parameters_changed)) {
    sync_new_values();
    replan_for_roster();
  }
  slices_.reduce();
  if (section.has(Flag::changed)) slices_.sync_values();
  if (section.has(Flag::changed) || section.has(Flag::allocates)) {
    memory_.agree(channel());
  }
  memory_.check(
      "This step's gradients are cleared on every rank: skip the optimizer step and go on with the "
      "next batch.");
  if (section.has(Flag::changed)) slot_table_.mark_synced();
  for (const auto& observer : observers_) observer->on_reduced();
  end_round(false);
}

void Reducer::sync_new_values() {
  std::vector<ValueSync::Item> items;
  for (Index index = 0; index < size(); ++index) {
    Slot* slot = slot_table_.parameter(index);
    const RosterEntry& agreed = slot_table_.roster().parameters[index];
    if (!agreed.fresh) continue;
    items.push_back({slot, &agreed, agreed.source, !slot->lacks_value});
  }
  std::vector<uint64_t> differed(items.size());
  for (size_t number : sync(items)) differed[number] = 1;
  if (memory_.has_failed()) return;
  for (const ValueSync::Item& item : items) item.slot->lacks_value = false;
  channel().all_reduce_or({"the comparison of new parameters"}, differed);

  const auto first = std::ranges::find(differed, 1u);
  if (first == differed.end()) return;
  const RosterEntry& example = *items[first - differed.begin()].agreed;
  const auto others = std::ranges::count(differed, 1u) - 1;
  warnings_.push_back(
      "The new parameter " + example.name +
      (others > 0 ? " (and " + std::to_string(others) + " more)" : "") +
      " had different values on different ranks, which this step's gradients come from. All now "
      "hold rank " +
      std::to_string(channel().label(example.source)) +
      "'s. To avoid this, seed all ranks alike before you make a parameter.");
}

void Reducer::abandon() {
  end_round(true);
  // This may be autograd's thread, whose stream is not the user's. The next round waits for it.
  for (const c10::Device device : devices_) streams_.note(device);
}

void Reducer::end_round(bool aborted) {
  engine_->end_round();
  for (const auto& slot : slot_table_.slots()) {
    slot->end_round();
    slot->had_arrived = std::exchange(slot->has_arrived, false);
    slot->arrivals = 0;
    if (!slot->had_arrived && slot->is_parameter()) slot->note_unarrived_gradient();
  }
  slices_.end_round();
  streams_.end_round();
  nonfinite_.end_round();
  buffers_.reset();
  memory_ = {};
  const Clock::time_point now = Clock::now(), ended = backward_ended_.value_or(now);
  record_.aborted = aborted;
  record_.backward_seconds = seconds(ended - std::min(ended, began_.value_or(ended)));
  record_.exposed_seconds = seconds(now - ended);
  uncommitted_ = std::exchange(record_, {});
  began_ = backward_ended_ = std::nullopt;
}

void Reducer::commit() {
  originals_.clear();
  const std::optional<RoundRecord> record = std::exchange(uncommitted_, std::nullopt);
  if (!record) return;
  for (const auto& observer : observers_) observer->on_round_end(*record);
}

void Reducer::undo() {
  originals_.restore(slot_table_, streams_);
  record_ = std::exchange(uncommitted_, std::nullopt).value_or(record_);
  buffers_.reset();
  memory_ = {};
  engine_->release(Engine::Release::transport);
  engine_->end_round();
  slot_table_.forget_roster();
  for (const auto& observer : observers_) observer->on_regroup();
  rebuild();
}

void Reducer::run_after_round() {
  if (const std::function<void()> action = std::exchange(after_round_, nullptr)) action();
}

void Reducer::notify(ModuleCallbacks::Event event) {
  ModuleCallbacks* callbacks = slot_table_.callbacks();
  if (!callbacks) return;
  if (event == ModuleCallbacks::Event::round_voided) return callbacks->notify(event, false, {});
  const bool changed = std::exchange(roster_changed_, false);
  callbacks->notify(event, changed, std::exchange(warnings_, {}));
}

void Reducer::clear_gradients() {
  buffers_.reset();
  if (is_closed()) return;
  originals_.clear();
  slot_table_.callbacks()->clear_gradients();
  engine_->release(Engine::Release::gradients);
  for (const auto& slot : slot_table_.slots()) {
    slot->end_round();
    if (slot->is_parameter()) slot->grad().reset();
  }
}

}  // namespace bucketred
