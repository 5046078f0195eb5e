#include "shard/sharding.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include "shard/sharded_param.h"

namespace bucketred {

using Mark = Section::Mark;

ShardEngine::ShardEngine(const Bucket::Context& context, Courier& courier, Counts& counts,
                         std::vector<std::string>& warnings)
    : context_(context),
      inventory_(context.inventory),
      courier_(courier),
      counts_(counts),
      warnings_(warnings),
      param_group_{context.transport, context.probe, context.options.caps.back()} {
  param_group_.owner = inventory_.owner();
  courier_.add(param_group_);
}

ShardEngine::~ShardEngine() {
  close();
  courier_.remove(param_group_);
}

void ShardEngine::plan_afresh() {
  if (!std::exchange(is_cut_, false)) cut_parameters();
}

// A parameter keeps its cut for as long as it keeps its size, since the optimizer's state has that
// cut. The ranks go by rank 0, so their cuts are the same even if their histories are not.
void ShardEngine::cut_parameters() {
  const std::vector<Agreed>& parameters = inventory_.roster().parameters;
  Transport& transport = param_group_.transport;
  std::vector<uint64_t> firsts(parameters.size());  // Each plus one, or zero for none.
  for (Index index = 0; transport.rank() == 0 && index < parameters.size(); ++index) {
    const Slot& slot = *inventory_.parameter(index);
    const Shard* old = slot.shard.get();
    if (old && old->cut().numel == parameters[index].numel()) firsts[index] = old->cut().first + 1;
    if (const auto home = home_of_parameter(slot.tensor)) firsts[index] = home->cut().first + 1;
  }
  transport.channel().all_reduce_or({"the cutting of parameters into slices"}, firsts);

  // Frozen parameters are evened out on their own, for the day that they are unfrozen.
  ShardPlanner trainable(transport.size()), frozen(transport.size());
  std::vector<std::shared_ptr<Shard>> shards;
  param_group_.devices.clear();
  for (Index index = 0; index < parameters.size(); ++index) {
    const Agreed& agreed = parameters[index];
    Slot& slot = *inventory_.parameter(index);
    ShardPlanner& cutter = agreed.trainable ? trainable : frozen;
    const ShardSpec cut = firsts[index]
                              ? cutter.cut(agreed.numel(), static_cast<int>(firsts[index]) - 1)
                              : cutter.cut(agreed.numel());
    if (!slot.shard || slot.shard->cut() != cut) {
      slot.shard = std::make_shared<Shard>(slot.tensor, cut, transport.rank());
    }
    slot.shard->index = index;
    slot.shard->set_types(slot.exact_type(), static_cast<at::ScalarType>(agreed.wire_type));
    slot.grad_hook->give_notice();
    shards.push_back(slot.shard);
    const c10::Device device = slot.tensor.device();
    if (!device.is_cpu() && !std::ranges::count(param_group_.devices, device)) {
      param_group_.devices.push_back(device);
    }
  }
  for (const auto& old : param_group_.shards) {
    if (old->index >= shards.size() || shards[old->index] != old) old->retire();
  }
  param_group_.shards = std::move(shards);
  param_group_.is_cast = inventory_.route().wire.has_value();
  param_group_.was_sent.assign(parameters.size(), false);
  is_taken_ = param_group_.was_late = param_group_.was_sent;
  ++plans_;
}

void ShardEngine::describe(Stats& stats) const {
  stats.plans = plans_;
  stats.buckets = last_buckets_;
  stats.bucket_bytes = last_bytes_;
}

void ShardEngine::close() {
  param_group_.owner = nullptr;
  for (const auto& shard : param_group_.shards) shard->retire();
}

bool ShardEngine::needs_round() const {
  return std::ranges::any_of(param_group_.shards, &Shard::has_whole_gradient);
}

void ShardEngine::arrive_locally(Slot& slot) {
  if (!slot.shard) return;
  slot.shard->trim();  // The whole gradient takes its place in the budget.
  slot.shard->lend(*param_group_.owner);
}

// A local arrival may have lent a stand-in again since the courier opened the round.
void ShardEngine::begin_round() {
  for (const auto& shard : param_group_.shards) shard->reclaim();
}

void ShardEngine::arrive(Slot& slot, bool /*nested*/) {
  if (slot.grad_hook->is_shared(slot.tensor)) {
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
void ShardEngine::take(Slot& slot) {
  if (!slot.index || slot.shard != param_group_.shards[*slot.index]) return;
  if (!slot.grad().defined() || slot.grad().sizes() != slot.tensor.sizes()) return;
  const c10::NoGradGuard no_grad;
  at::Tensor gradient = std::exchange(slot.grad(), at::Tensor());
  if (gradient.requires_grad()) gradient = gradient.detach();
  if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  if (!kernels::is_plain(gradient) || !gradient.is_contiguous()) {
    gradient = at::empty(gradient.sizes(), gradient.options()).copy_(gradient);
  }
  slot.shard->gradient();  // On this thread, malloc can give it the place of an earlier gradient.
  courier_.take(param_group_, *slot.index, std::move(gradient));
  is_taken_[*slot.index] = true;
}

void ShardEngine::hand_in() {
  for (const c10::Device device : param_group_.devices) context_.streams.join(device);
  for (Slot* slot : inventory_.parameters()) {
    if (slot) take(*slot);
  }
}

void ShardEngine::report(Section section) {
  for (const auto& slot : inventory_.slots()) {
    if (slot->is_parameter() && slot->grad().defined()) check_shape(*slot, slot->grad());
  }
  for (Index index = 0; index < param_group_.shards.size(); ++index) {
    if (is_taken_[index]) section.set(Mark::packed, index);
    if (!inventory_.parameter(index)) continue;
    section.set(param_group_.was_held[index] ? Mark::kept : Mark::cleared, index);
  }
}

Engine::Delivery ShardEngine::delivery(const Slot& slot) const {
  if (param_group_.was_late[*slot.index]) return Delivery::late;
  return is_taken_[*slot.index] || slot.grad().defined() ? Delivery::on_time : Delivery::none;
}

void ShardEngine::review(const Section& section) {
  for (Index index = 0; index < param_group_.shards.size(); ++index) {
    if (section.has(Mark::kept, index) && section.has(Mark::cleared, index)) {
      throw Error(Error::Kind::mismatch,
                  "The gradient of " + inventory_.roster().parameters[index].name +
                      " was cleared on some ranks and kept on others, and each holds only a slice "
                      "of it. Call zero_grad() on every rank, also on one that has no batch.");
    }
    counts_.late_gradients += param_group_.was_late[index];
    const Slot* slot = inventory_.parameter(index);
    if (!slot || is_taken_[index]) continue;
    if (param_group_.was_sent[index]) {
      ++counts_.missing_gradients;
    } else if (slot->tensor.requires_grad()) {
      ++counts_.unused_gradients;
    } else {
      param_group_.shards[index]->trim();
    }
  }
}

void ShardEngine::settle_new_roster() {
  cut_parameters();
  is_cut_ = true;
  hand_in();
  ControlChannel& channel = param_group_.transport.channel();
  const bool has_failed = courier_.finish(channel, 0) != nullptr;
  for (const Answer& answer :
       all_gather_bytes(channel, {"the report on new slices"}, has_failed ? "failed" : "")) {
    if (answer.text.empty()) continue;
    throw Error(
        Error::Kind::step_aborted,
        "There was no room for the gradients of new parameters on " + name_ranks(answer.ranks) +
            ". This step's gradients are cleared on every rank: go on with the next batch.");
  }
}

void ShardEngine::end_round() {
  is_taken_.assign(is_taken_.size(), false);
  counts_.early_launches = param_group_.early_buckets;
  counts_.bytes_sent = last_bytes_ = param_group_.bytes;
  counts_.bytes_resent = param_group_.bytes_resent;
  last_buckets_ = param_group_.buckets;
  if (param_group_.has_stalled && !std::exchange(has_warned_, true)) {
    warnings_.emplace_back(
        "This rank has waited seconds for another in the middle of backward, and gone on with more "
        "whole gradients in memory than its budget. If backward runs a collective of your own at "
        "different points on different ranks, pass overlap=False to be spared the wait.");
  }
  if (param_group_.was_held_for_neighbour && !std::exchange(has_warned_of_neighbour_, true)) {
    warnings_.emplace_back(
        "This sharded model keeps whole gradients until backward ends, because that backward also "
        "runs through a wrapper with other communicators. To save that memory, give both the same "
        "process group, min_ranks and peer_timeout.");
  }
}

void ShardEngine::clear_gradients() {
  for (const auto& shard : param_group_.shards) shard->clear();
}

}  // namespace bucketred
