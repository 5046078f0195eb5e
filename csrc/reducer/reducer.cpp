#include "reducer/reducer.h"

#include <atomic>

#include "core/error.h"
#include "replicate/replication.h"
#include "shard/sharding.h"

namespace bucketred {

using Flag = Section::Flag;

namespace {

double seconds(std::chrono::duration<double> span) { return span.count(); }

// Without a `source`, each tensor has that of the roster.
std::vector<ValueSync::Item> buffers_of(const Inventory& inventory, std::optional<int> source) {
  std::vector<ValueSync::Item> items;
  const std::vector<Agreed>& buffers = inventory.roster().buffers;
  for (size_t number = 0; number < buffers.size(); ++number) {
    items.push_back(
        {&inventory.buffer(number), &buffers[number], source.value_or(buffers[number].source)});
  }
  return items;
}

std::vector<ValueSync::Item> tensors_of(const Inventory& inventory, std::optional<int> source) {
  std::vector<ValueSync::Item> items = buffers_of(inventory, source);
  const std::vector<Agreed>& parameters = inventory.roster().parameters;
  for (Index index = 0; index < parameters.size(); ++index) {
    const Agreed& agreed = parameters[index];
    items.push_back({inventory.parameter(index), &agreed, source.value_or(agreed.source)});
  }
  return items;
}

}  // namespace

void check_shape(const Slot& slot, const at::Tensor& gradient) {
  if (gradient.sizes() == slot.descriptor.shape) return;
  throw Error(Error::Kind::mismatch,
              slot.name() + " has shape " + name_shape(slot.descriptor.shape) +
                  ", but its .grad has shape " + name_shape(gradient.sizes().vec()) +
                  ". Set .grad to None when you resize a parameter");
}

Reducer::Reducer(std::unique_ptr<Owner> owner, Options options, Transport& transport,
                 Courier& courier, const Attendance& attendance, Slot::OnArrival on_arrival)
    : options_(std::move(options)),
      transport_(transport),
      inventory_(std::move(owner), std::move(on_arrival)),
      probe_(options_.find_nonfinite),
      context_{inventory_, options_, transport,  streams_,
               probe_,     memory_,  attendance, options_.can_undo ? &originals_ : nullptr} {
  if (options_.stage == 0) {
    policy_ = std::make_unique<ReplicateEngine>(context_, record_.counts, replans_);
  } else {
    policy_ = std::make_unique<ShardEngine>(context_, courier, record_.counts, warnings_);
  }
}

void Reducer::start() {
  inventory_.refresh();
  for (const auto& slot : inventory_.slots()) {
    slot->descriptor.fresh = options_.fresh.contains(slot->name());
  }
  adopt(inventory_.negotiate(transport_.channel()));
  plan_afresh();
  if (options_.sync_at_start) {
    sync(tensors_of(inventory_, std::nullopt));
  } else {
    sync_new_values();
  }
  memory_.check("Free some, and wrap the module again.");
  inventory_.mark_synced();
}

void Reducer::sync_values(int source) {
  inventory_.refresh();
  uint64_t changed[] = {inventory_.changed(), inventory_.parameters_changed()};
  transport_.channel().all_reduce_or({"the sync of weights and buffers"}, changed);
  if (changed[0]) adopt(inventory_.negotiate(transport_.channel()));
  if (changed[1]) plan_for_new_roster();
  std::vector<ValueSync::Item> items = tensors_of(inventory_, source);
  // A tensor that `source` has just been given a shape for has no value there.
  std::vector<uint64_t> is_blank(changed[0] ? items.size() : 0);
  for (size_t number = 0; number < is_blank.size(); ++number) {
    is_blank[number] = std::exchange(items[number].slot->is_blank, false);
  }
  transport_.channel().all_reduce_or({"the search for parameters without values"}, is_blank);
  for (size_t number = 0; number < is_blank.size(); ++number) {
    if (is_blank[number]) items[number].source = items[number].agreed->source;
  }
  sync(std::move(items));
  std::exchange(memory_, {}).check("The ranks' weights may differ: wrap the module again.");
  inventory_.mark_synced();
}

// It does nothing if some rank has no memory for it.
std::vector<size_t> Reducer::sync(std::vector<ValueSync::Item> items) {
  if (items.empty()) return {};
  std::optional<ValueSync> values;
  memory_.attempt([&] { values.emplace(std::move(items), transport_, memory_); });
  if (!memory_.agree(transport_.channel())) return {};
  values->launch();
  return values->finish();
}

void Reducer::close() {
  buffers_.reset();
  originals_.clear();
  inventory_.close();
  policy_->close();
}

void Reducer::adopt(Roster roster) {
  causes_ = journal_.is_adopted()
                ? compare_rosters(inventory_.roster().parameters, roster.parameters)
                : PlanCauses{{PlanCause::Kind::regroup}};
  journal_.adopt(roster.parameters);
  inventory_.adopt(std::move(roster));
  policy_->note_roster();
  roster_changed_ = true;
}

void Reducer::plan_afresh() {
  devices_.clear();
  for (Index index = 0; index < size(); ++index) {
    const c10::Device device = inventory_.parameter(index)->tensor.device();
    if (std::ranges::find(devices_, device) == devices_.end()) devices_.push_back(device);
  }
  ordered_ = on_device_ = false;
  for (const c10::Device device : devices_) {
    // NCCL starts up in its first collective, and blocks for that. Not in the middle of backward.
    at::Tensor zero;
    memory_.attempt([&] { zero = transport_.allocate(1, at::kFloat, device).zero_(); });
    if (memory_.agree(transport_.channel())) transport_.all_reduce(zero).wait();
    ordered_ |= transport_.is_ordered(device);
    on_device_ |= !device.is_cpu();
    static std::atomic<bool> warned = false;
    if (!kernels::is_fused(device) && !warned.exchange(true)) {
      warnings_.push_back("This build of bucketred has no kernels for " + device.str() +
                          ", so it packs gradients with ATen's foreach operations, which is "
                          "slower. " +
                          inventory_.owner()->why_no_kernels(device));
    }
  }
  policy_->plan_afresh();
}

void Reducer::plan_for_new_roster() {
  plan_afresh();
  replans_.add(std::exchange(causes_, {}));
}

Stats Reducer::stats(bool detail) const {
  Stats stats = stats_;
  stats.shared_memory = options_.shared_memory;
  if (detail) {
    stats.findings = journal_.findings();
    stats.findings_as_of = journal_.ranks_as_of();
    stats.replans = replans_.recent();
  }
  stats.waits = waits_.comparison();
  policy_->describe(stats);
  return stats;
}

bool Reducer::needs_round() {
  inventory_.refresh();
  return inventory_.changed() || owes_buffers_ || policy_->needs_round();
}

bool Reducer::will_accumulate(const autograd::Task& task) const {
  return std::ranges::any_of(inventory_.slots(), [&](const auto& slot) {
    return slot->grad_hook && task.will_accumulate(slot->tensor);
  });
}

void Reducer::note_arrival(Slot& slot, const at::Tensor& incoming) {
  slot.has_arrived = true;
  streams_.note(slot.tensor.device());
  if (slot.taken.defined()) streams_.join(slot.tensor.device());
  slot.note_arrival(incoming);
  probe_.note_arrival(slot);
}

void Reducer::arrive_locally(Slot& slot, const at::Tensor& incoming) {
  if (!slot.is_parameter()) return;
  note_arrival(slot, incoming);
  policy_->arrive_locally(slot);
  slot.made_by_autograd = false;  // By the next round, the user may have taken a view of it.
}

void Reducer::pin_gradients() {
  for (const auto& slot : inventory_.slots()) slot->pin_gradients();
}

void Reducer::begin_round() {
  if (began_) return;
  began_ = Clock::now();
  // A backward that fails may end on another stream, while this one still reads the last means.
  for (const c10::Device device : devices_) streams_.note(device);
  inventory_.refresh();
  record_.check_seconds = seconds(Clock::now() - *began_);
  policy_->begin_round();
}

void Reducer::arrive(Slot& slot, const at::Tensor& incoming, bool nested) {
  if (!slot.is_parameter()) return;
  note_arrival(slot, incoming);
  ++record_.counts.arrivals;
  ++slot.arrivals;
  policy_->arrive(slot, nested);
}

void Reducer::end_backward() {
  if (!backward_ended_) backward_ended_ = Clock::now();
  policy_->end_backward();
}

std::vector<Journal::Sighting> Reducer::sightings(bool has_backward) const {
  std::vector<Journal::Sighting> seen(size());
  for (Index index = 0; index < size(); ++index) {
    const Slot* slot = inventory_.parameter(index);
    if (!slot) continue;
    const Engine::Delivery delivery = policy_->delivery(*slot);
    const bool given =
        delivery != Engine::Delivery::none && !(has_backward && slot->holds_old_gradient());
    seen[index] = {given, !given && slot->tensor.requires_grad(),
                   given && delivery == Engine::Delivery::late, slot->arrivals};
  }
  return seen;
}

void Reducer::report(Section section, bool has_backward) {
  policy_->report(section);
  std::vector<Journal::Sighting> seen = sightings(has_backward);
  // A rank that has joined, or has no batch, lacks no parameter's gradient in particular.
  is_empty_ = !has_backward && std::ranges::none_of(seen, &Journal::Sighting::given);
  if (is_empty_) seen.assign(size(), {});
  journal_.report(std::move(seen), section);
  waits_.report(section);
  inventory_.refresh_buffers();
  section.set(Flag::changed, inventory_.changed());
  section.set(Flag::parameters_changed, inventory_.parameters_changed());
  buffers_.reset();
  if (inventory_.changed() || is_closed()) return;
  buffers_.emplace(buffers_of(inventory_, context_.attendance.buffer_source), transport_, memory_);
  section.set(Flag::allocates, buffers_->has_sparse());
}

void Reducer::keep_originals() {
  if (!options_.can_undo) return;
  memory_.attempt([&] { originals_.copy_leftovers(inventory_, streams_, transport_); });
}

void Reducer::keep_journal(const Section& section, bool is_final, double seconds_waited) {
  ControlChannel& channel = transport_.channel();
  const int64_t round = stats_.rounds + 1;
  replans_.set_round(round);
  waits_.review(section, seconds_waited + policy_->seconds_held_up(), is_empty_, round, channel);
  journal_.review(section, is_final, round, channel);
  if (options_.strict) {
    journal_.enforce(section, channel);
  } else if (std::optional<std::string> warning = journal_.take_warning()) {
    warnings_.push_back(std::move(*warning));
  }
}

void Reducer::complete(const Section& section, bool is_final) {
  policy_->review(section);
  owes_buffers_ = !is_final && !inventory_.roster().buffers.empty();
  if (section.has(Flag::changed)) {
    buffers_.reset();
    Roster roster = inventory_.negotiate(transport_.channel());
    policy_->hand_back(section);  // While the old roster says whose gradients the buckets hold.
    adopt(std::move(roster));
    sync(buffers_of(inventory_, context_.attendance.buffer_source));
  } else {
    if (is_final) buffers_->launch();
    policy_->hand_back(section);
    buffers_->finish();
    buffers_.reset();
  }

  if (section.has(Flag::parameters_changed)) {
    policy_->settle_new_roster();
    sync_new_values();
    plan_for_new_roster();
  } else {
    policy_->settle(section);
  }
  if (section.has(Flag::changed) || section.has(Flag::allocates)) {
    memory_.agree(transport_.channel());
  }
  memory_.check(
      "This step's gradients are cleared on every rank: skip the optimizer step and go on with the "
      "next batch.");
  if (section.has(Flag::changed)) inventory_.mark_synced();
  if (auto found = probe_.report(inventory_, transport_.channel(), stats_.rounds + 1)) {
    warnings_.push_back(std::move(*found));
  }
  end_round(false);
}

void Reducer::sync_new_values() {
  std::vector<ValueSync::Item> items;
  for (Index index = 0; index < size(); ++index) {
    Slot* slot = inventory_.parameter(index);
    const Agreed& agreed = inventory_.roster().parameters[index];
    if (!agreed.fresh) continue;
    items.push_back({slot, &agreed, agreed.source, !slot->is_blank});
  }
  std::vector<uint64_t> differed(items.size());
  for (size_t number : sync(items)) differed[number] = 1;
  if (memory_.has_failed()) return;
  for (const ValueSync::Item& item : items) item.slot->is_blank = false;
  transport_.channel().all_reduce_or({"the comparison of new parameters"}, differed);

  const auto first = std::ranges::find(differed, 1u);
  if (first == differed.end()) return;
  const Agreed& example = *items[first - differed.begin()].agreed;
  const auto others = std::ranges::count(differed, 1u) - 1;
  warnings_.push_back(
      "The new parameter " + example.name +
      (others > 0 ? " (and " + std::to_string(others) + " more)" : "") +
      " had different values on different ranks, which this step's gradients come from. All now "
      "hold rank " +
      std::to_string(transport_.channel().label(example.source)) +
      "'s. To avoid this, seed all ranks alike before you make a parameter.");
}

void Reducer::abandon() {
  policy_->abandon();
  end_round(true);
  // This may be autograd's thread, whose stream is not the user's. The next round waits for it.
  for (const c10::Device device : devices_) streams_.note(device);
}

void Reducer::end_round(bool aborted) {
  for (const auto& slot : inventory_.slots()) {
    slot->end_round();
    slot->had_arrived = std::exchange(slot->has_arrived, false);
    slot->arrivals = 0;
    if (!slot->had_arrived && slot->is_parameter()) slot->note_unarrived_gradient();
  }
  policy_->end_round();
  streams_.end_round();
  probe_.end_round();
  buffers_.reset();
  memory_ = {};
  const Clock::time_point now = Clock::now(), ended = backward_ended_.value_or(now);
  record_.aborted = aborted;
  record_.backward_seconds = seconds(ended - std::min(ended, began_.value_or(ended)));
  record_.exposed_seconds = seconds(now - ended);
  stats_.add(std::exchange(record_, {}));
  replans_.set_round(stats_.rounds);
  is_recorded_ = true;
  began_ = backward_ended_ = std::nullopt;
}

void Reducer::commit() {
  originals_.clear();
  is_recorded_ = false;
}

void Reducer::undo() {
  originals_.restore(inventory_, streams_);
  if (std::exchange(is_recorded_, false)) record_ = stats_.take_back();
  buffers_.reset();
  memory_ = {};
  policy_->break_off();
  policy_->end_round();
  inventory_.forget_roster();
  journal_.start_over();
  waits_.start_over();
  plan_afresh();
}

void Reducer::run_hook() {
  if (!is_closed()) policy_->run_hook(*inventory_.owner());
}

void Reducer::notify_owner(Owner::Event event) {
  if (is_closed()) return;
  if (event == Owner::Event::round_voided) return inventory_.owner()->notify(event, false, {});
  const bool changed = std::exchange(roster_changed_, false);
  inventory_.owner()->notify(event, changed, std::exchange(warnings_, {}));
}

void Reducer::break_off() {
  clear_gradients();
  policy_->break_off();
}

void Reducer::clear_gradients() {
  buffers_.reset();
  if (is_closed()) return;
  originals_.clear();
  inventory_.owner()->clear_gradients();
  policy_->clear_gradients();
  for (const auto& slot : inventory_.slots()) {
    slot->end_round();
    if (slot->is_parameter()) slot->grad().reset();
  }
}

}  // namespace bucketred
