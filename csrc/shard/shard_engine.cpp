#include "shard/shard_engine.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include "shard/shard_scheduler.h"
#include "shard/sharded_param.h"

namespace bucketred {

using Mark = Section::Mark;

// Null until the parameter is in the roster.
static Shard* shard_of(const Slot& slot) { return static_cast<Shard*>(slot.engine_state.get()); }

ShardEngine::ShardEngine(const EngineContext& context, GroupState& group, int stage,
                         MakeShardedGrad make_grad)
    : context_(context),
      slot_table_(context.slot_table),
      queue_(group.use_scheduler<ShardScheduler>().queue()),
      param_group_{context.transport, context.nonfinite, context.options.caps.back(),
                   context.options.overlap, std::move(make_grad)} {
  traits_ = {.reduces_always = stage > 1,
             .has_collective_step = true,
             .capture_error =
                 "The backward of a sharded model cannot be captured in a CUDA graph, because its "
                 "gradients are freed as they leave. Capture submodules with "
                 "torch.cuda.make_graphed_callables."};
  queue_.add(param_group_);
}

ShardEngine::~ShardEngine() {
  release(Release::module);
  queue_.remove(param_group_);
}

void ShardEngine::rebuild() {
  if (!std::exchange(is_cut_, false)) cut_parameters();
}

// A parameter keeps its cut for as long as it keeps its size, since the optimizer's state has that
// cut. The ranks go by rank 0, so their cuts are the same even if their histories are not.
void ShardEngine::cut_parameters() {
  const std::vector<RosterEntry>& parameters = slot_table_.roster().parameters;
  Transport& transport = param_group_.transport;
  std::vector<uint64_t> firsts(parameters.size());  // Each plus one, or zero for none.
  for (Index index = 0; transport.rank() == 0 && index < parameters.size(); ++index) {
    const Slot& slot = *slot_table_.parameter(index);
    const Shard* old = shard_of(slot);
    if (old && old->cut().numel == parameters[index].numel()) firsts[index] = old->cut().first + 1;
    if (const auto storage = sharded_param_storage(slot.tensor))
      firsts[index] = storage->cut().first + 1;
  }
  transport.channel().all_reduce_or({"the cutting of parameters into slices"}, firsts);

  // Frozen parameters are evened out on their own, for the day that they are unfrozen.
  ShardPlanner trainable(transport.size()), frozen(transport.size());
  std::vector<std::shared_ptr<Shard>> shards;
  param_group_.devices.clear();
  for (Index index = 0; index < parameters.size(); ++index) {
    const RosterEntry& agreed = parameters[index];
    Slot& slot = *slot_table_.parameter(index);
    ShardPlanner& planner = agreed.trainable ? trainable : frozen;
    const ShardSpec cut = firsts[index]
                              ? planner.cut(agreed.numel(), static_cast<int>(firsts[index]) - 1)
                              : planner.cut(agreed.numel());
    if (!shard_of(slot) || shard_of(slot)->cut() != cut) {
      slot.engine_state = std::make_shared<Shard>(slot.tensor, cut, transport.rank());
    }
    Shard& shard = *shards.emplace_back(shard_of(slot)->shared_from_this());
    shard.index = index;
    shard.set_types(slot.exact_type(), static_cast<at::ScalarType>(agreed.wire_type));
    slot.grad_hook->enable_before_accumulate();
    const c10::Device device = slot.tensor.device();
    if (!device.is_cpu() && !std::ranges::count(param_group_.devices, device)) {
      param_group_.devices.push_back(device);
    }
  }
  for (const auto& old : param_group_.shards) {
    if (old->index >= shards.size() || shards[old->index] != old) old->retire();
  }
  param_group_.shards = std::move(shards);
  param_group_.is_cast = slot_table_.route().wire.has_value();
  param_group_.was_sent.assign(parameters.size(), false);
  is_taken_ = param_group_.was_late = param_group_.was_sent;
  ++status_.plans;
}

bool ShardEngine::needs_round() const {
  return std::ranges::any_of(param_group_.shards, &Shard::has_whole_gradient);
}

// A local arrival may have put a ShardedGradient back since the queue opened the round.
void ShardEngine::begin_round() {
  for (const auto& shard : param_group_.shards) shard->uninstall_grad();
}

bool ShardEngine::on_gradient(Slot& slot, const Arrival& arrival) {
  if (!slot.is_parameter()) return queue_.is_full();
  if (!arrival.round) {
    if (Shard* shard = shard_of(slot)) {
      shard->trim();  // The whole gradient takes its place in the budget.
      shard->install_grad(param_group_.make_grad);
    }
    return false;
  }
  if (slot.grad_hook->is_shared(slot.tensor)) {
    throw Error(Error::Kind::usage,
                slot.name() +
                    " is in a sharded model and in another wrapper, and only one can take its "
                    "gradient. Put both modules into one, and shard that.");
  }
  context_.counts.repeated_arrivals += slot.index && is_taken_[*slot.index];
  enqueue(slot);
  return queue_.is_full();
}

// What does not fit the roster stays in `.grad`, until there is a new one. So does the gradient of
// a parameter that has taken another's name, and with it a place whose shard is about to go.
void ShardEngine::enqueue(Slot& slot) {
  if (!slot.index || shard_of(slot) != param_group_.shards[*slot.index].get()) return;
  if (!slot.grad().defined() || slot.grad().sizes() != slot.tensor.sizes()) return;
  const c10::NoGradGuard no_grad;
  at::Tensor gradient = std::exchange(slot.grad(), at::Tensor());
  if (gradient.requires_grad()) gradient = gradient.detach();
  if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  if (!kernels::is_plain(gradient) || !gradient.is_contiguous()) {
    gradient = at::empty(gradient.sizes(), gradient.options()).copy_(gradient);
  }
  // Allocates the slice here, and not on the worker, so that it can reuse a freed gradient's
  // memory.
  shard_of(slot)->gradient();
  queue_.push(param_group_, *slot.index, std::move(gradient));
  is_taken_[*slot.index] = true;
}

void ShardEngine::enqueue_rest() {
  for (const c10::Device device : param_group_.devices) context_.streams.join(device);
  for (Slot* slot : slot_table_.parameters()) {
    if (slot) enqueue(*slot);
  }
}

void ShardEngine::report(Section section) {
  for (const auto& slot : slot_table_.slots()) {
    if (slot->is_parameter() && slot->grad().defined()) slot->check_shape(slot->grad());
  }
  for (Index index = 0; index < param_group_.shards.size(); ++index) {
    if (is_taken_[index]) section.set(Mark::packed, index);
    Slot* slot = slot_table_.parameter(index);
    if (!slot) continue;
    section.set(param_group_.was_held[index] ? Mark::kept : Mark::cleared, index);
    slot->delivery = param_group_.was_late[index]                 ? Slot::Delivery::late
                     : is_taken_[index] || slot->grad().defined() ? Slot::Delivery::on_time
                                                                  : Slot::Delivery::none;
  }
  status_.seconds_held_up = param_group_.seconds_held_up;
}

void ShardEngine::review(const Section& section) {
  for (Index index = 0; index < param_group_.shards.size(); ++index) {
    if (section.has(Mark::kept, index) && section.has(Mark::cleared, index)) {
      throw Error(Error::Kind::mismatch,
                  "The gradient of " + slot_table_.roster().parameters[index].name +
                      " was cleared on some ranks and kept on others, and each holds only a slice "
                      "of it. Call zero_grad() on every rank, also on one that has no batch.");
    }
    context_.counts.late_gradients += param_group_.was_late[index];
    const Slot* slot = slot_table_.parameter(index);
    if (!slot || is_taken_[index]) continue;
    if (param_group_.was_sent[index]) {
      ++context_.counts.missing_gradients;
    } else if (slot->tensor.requires_grad()) {
      ++context_.counts.unused_gradients;
    } else {
      param_group_.shards[index]->trim();
    }
  }
}

void ShardEngine::settle(const Section& section) {
  if (!section.has(Section::Flag::parameters_changed)) return;
  cut_parameters();
  is_cut_ = true;
  enqueue_rest();
  ControlChannel& channel = param_group_.transport.channel();
  const bool has_failed = queue_.finish(channel, 0) != nullptr;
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
  context_.counts.early_launches = param_group_.early_buckets;
  context_.counts.bytes_sent = status_.bucket_bytes = param_group_.bytes;
  context_.counts.bytes_resent = param_group_.bytes_resent;
  status_.buckets = param_group_.buckets;
  if (param_group_.has_stalled && !std::exchange(has_warned_of_stall_, true)) {
    context_.warnings.emplace_back(
        "This rank has waited seconds for another in the middle of backward, and gone on with more "
        "whole gradients in memory than its budget. If backward runs a collective of your own at "
        "different points on different ranks, pass overlap=False to be spared the wait.");
  }
  if (param_group_.was_held_for_other_group && !std::exchange(has_warned_of_other_group_, true)) {
    context_.warnings.emplace_back(
        "This sharded model keeps whole gradients until backward ends, because that backward also "
        "runs through a wrapper with other communicators. To save that memory, give both the same "
        "process group, min_ranks and peer_timeout.");
  }
}

void ShardEngine::release(Release what) {
  if (what == Release::transport) return;
  for (const auto& shard : param_group_.shards) {
    what == Release::module ? shard->retire() : shard->clear();
  }
}

}  // namespace bucketred
