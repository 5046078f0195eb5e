#include "zero/sharding.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include "depot/hollow.h"

namespace bucketred {

using Mark = Section::Mark;

Sharding::Sharding(const Bucket::Context& context, Courier& courier, Counts& counts,
                   std::vector<std::string>& warnings)
    : context_(context),
      inventory_(context.inventory),
      courier_(courier),
      counts_(counts),
      warnings_(warnings),
      lane_{context.transport, context.probe, context.options.caps.back()} {
  lane_.owner = inventory_.owner();
  courier_.add(lane_);
}

Sharding::~Sharding() {
  close();
  courier_.remove(lane_);
}

void Sharding::plan_afresh() {
  if (!std::exchange(is_cut_, false)) cut_parameters();
}

// A parameter keeps its cut for as long as it keeps its size, since the optimizer's state has that
// cut. The ranks go by rank 0, so their cuts are the same even if their histories are not.
void Sharding::cut_parameters() {
  const std::vector<Agreed>& parameters = inventory_.roster().parameters;
  Transport& transport = lane_.transport;
  std::vector<uint64_t> firsts(parameters.size());  // Each plus one, or zero for none.
  for (Index index = 0; transport.rank() == 0 && index < parameters.size(); ++index) {
    const Slot& slot = *inventory_.parameter(index);
    const Shard* old = slot.shard.get();
    if (old && old->cut().numel == parameters[index].numel()) firsts[index] = old->cut().first + 1;
    if (const auto home = home_of_parameter(slot.tensor)) firsts[index] = home->cut().first + 1;
  }
  transport.channel().exchange({"the cutting of parameters into slices"}, firsts);

  // Frozen parameters are evened out on their own, for the day that they are unfrozen.
  Cutter trainable(transport.size()), frozen(transport.size());
  std::vector<std::shared_ptr<Shard>> shards;
  lane_.devices.clear();
  for (Index index = 0; index < parameters.size(); ++index) {
    const Agreed& agreed = parameters[index];
    Slot& slot = *inventory_.parameter(index);
    Cutter& cutter = agreed.trainable ? trainable : frozen;
    const Cut cut = firsts[index] ? cutter.cut(agreed.numel(), static_cast<int>(firsts[index]) - 1)
                                  : cutter.cut(agreed.numel());
    if (!slot.shard || slot.shard->cut() != cut) {
      slot.shard = std::make_shared<Shard>(slot.tensor, cut, transport.rank());
    }
    slot.shard->index = index;
    slot.shard->set_types(slot.exact_type(), static_cast<at::ScalarType>(agreed.wire_type));
    slot.tap->give_notice();
    shards.push_back(slot.shard);
    const c10::Device device = slot.tensor.device();
    if (!device.is_cpu() && !std::ranges::count(lane_.devices, device)) {
      lane_.devices.push_back(device);
    }
  }
  for (const auto& old : lane_.shards) {
    if (old->index >= shards.size() || shards[old->index] != old) old->retire();
  }
  lane_.shards = std::move(shards);
  lane_.is_cast = inventory_.route().wire.has_value();
  lane_.was_sent.assign(parameters.size(), false);
  is_taken_ = lane_.was_late = lane_.was_sent;
  ++plans_;
}

void Sharding::describe(Stats& stats) const {
  stats.plans = plans_;
  stats.buckets = last_buckets_;
  stats.bucket_bytes = last_bytes_;
}

void Sharding::close() {
  lane_.owner = nullptr;
  for (const auto& shard : lane_.shards) shard->retire();
}

bool Sharding::needs_round() const {
  return std::ranges::any_of(lane_.shards, &Shard::has_whole_gradient);
}

void Sharding::arrive_locally(Slot& slot) {
  if (!slot.shard) return;
  slot.shard->trim();  // The whole gradient takes its place in the budget.
  slot.shard->lend(*lane_.owner);
}

// A local arrival may have lent a stand-in again since the courier opened the round.
void Sharding::begin_round() {
  for (const auto& shard : lane_.shards) shard->reclaim();
}

void Sharding::arrive(Slot& slot, bool /*nested*/) {
  if (slot.tap->is_shared(slot.tensor)) {
    throw Error(Error::Kind::usage,
                slot.name() +
                    " is in a sharded model and in another wrapper, and only one can take its "
                    "gradient. Put both modules into one, and shard that.");
  }
  counts_.repeated_arrivals += slot.index && is_taken_[*slot.index];
  take(slot);
}

// What does not fit the roster stays in `.grad`, until there is a new one. So does the gradient of
// a parameter that has taken another's name, and with it a place whose shard is about to go.
void Sharding::take(Slot& slot) {
  if (!slot.index || slot.shard != lane_.shards[*slot.index]) return;
  if (!slot.grad().defined() || slot.grad().sizes() != slot.tensor.sizes()) return;
  const c10::NoGradGuard no_grad;
  at::Tensor gradient = std::exchange(slot.grad(), at::Tensor());
  if (gradient.requires_grad()) gradient = gradient.detach();
  if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  if (!kernels::is_plain(gradient) || !gradient.is_contiguous()) {
    gradient = at::empty(gradient.sizes(), gradient.options()).copy_(gradient);
  }
  slot.shard->gradient();  // On this thread, malloc can give it the place of an earlier gradient.
  courier_.take(lane_, *slot.index, std::move(gradient));
  is_taken_[*slot.index] = true;
}

void Sharding::hand_in() {
  for (const c10::Device device : lane_.devices) context_.streams.join(device);
  for (Slot* slot : inventory_.parameters()) {
    if (slot) take(*slot);
  }
}

void Sharding::report(Section section) {
  for (const auto& slot : inventory_.slots()) {
    if (slot->is_parameter() && slot->grad().defined()) check_shape(*slot, slot->grad());
  }
  for (Index index = 0; index < lane_.shards.size(); ++index) {
    if (is_taken_[index]) section.set(Mark::packed, index);
    if (!inventory_.parameter(index)) continue;
    section.set(lane_.was_held[index] ? Mark::kept : Mark::cleared, index);
  }
}

Policy::Delivery Sharding::delivery(const Slot& slot) const {
  if (lane_.was_late[*slot.index]) return Delivery::late;
  return is_taken_[*slot.index] || slot.grad().defined() ? Delivery::on_time : Delivery::none;
}

void Sharding::review(const Section& section) {
  for (Index index = 0; index < lane_.shards.size(); ++index) {
    if (section.has(Mark::kept, index) && section.has(Mark::cleared, index)) {
      throw Error(Error::Kind::mismatch,
                  "The gradient of " + inventory_.roster().parameters[index].name +
                      " was cleared on some ranks and kept on others, and each holds only a slice "
                      "of it. Call zero_grad() on every rank, also on one that has no batch.");
    }
    counts_.late_gradients += lane_.was_late[index];
    const Slot* slot = inventory_.parameter(index);
    if (!slot || is_taken_[index]) continue;
    if (lane_.was_sent[index]) {
      ++counts_.missing_gradients;
    } else if (slot->tensor.requires_grad()) {
      ++counts_.unused_gradients;
    } else {
      lane_.shards[index]->trim();
    }
  }
}

void Sharding::settle_new_roster() {
  cut_parameters();
  is_cut_ = true;
  hand_in();
  Channel& channel = lane_.transport.channel();
  const bool has_failed = courier_.finish(channel, 0) != nullptr;
  for (const Answer& answer :
       poll(channel, {"the report on new slices"}, has_failed ? "failed" : "")) {
    if (answer.text.empty()) continue;
    throw Error(
        Error::Kind::step_aborted,
        "There was no room for the gradients of new parameters on " + name_ranks(answer.ranks) +
            ". This step's gradients are cleared on every rank: go on with the next batch.");
  }
}

void Sharding::end_round() {
  is_taken_.assign(is_taken_.size(), false);
  counts_.early_launches = lane_.early_buckets;
  counts_.bytes_sent = last_bytes_ = lane_.bytes;
  counts_.bytes_resent = lane_.bytes_resent;
  last_buckets_ = lane_.buckets;
  if (lane_.has_stalled && !std::exchange(has_warned_, true)) {
    warnings_.emplace_back(
        "This rank has waited seconds for another in the middle of backward, and gone on with more "
        "whole gradients in memory than its budget. If backward runs a collective of your own at "
        "different points on different ranks, pass overlap=False to be spared the wait.");
  }
  if (lane_.was_held_for_neighbour && !std::exchange(has_warned_of_neighbour_, true)) {
    warnings_.emplace_back(
        "This sharded model keeps whole gradients until backward ends, because that backward also "
        "runs through a wrapper with other communicators. To save that memory, give both the same "
        "process group, min_ranks and peer_timeout.");
  }
}

void Sharding::clear_gradients() {
  for (const auto& shard : lane_.shards) shard->clear();
}

}  // namespace bucketred
