// How a group turns the events of a backward into a round.
#include "reducer/group.h"

namespace bucketred {

using autograd::BackwardEndHook;
using autograd::OutputHooks;
using autograd::Task;
using Sync = Participation::Sync;

void Group::on_gradient(WrapperId id, Slot& slot, const at::Tensor& incoming) {
  const bool had_round = has_round_;
  as_hook([&] {
    Reducer* reducer = state_.find(id);
    const std::optional<Task> task = Task::current();
    if (!reducer || !task) return;
    const bool is_round = enter(*reducer, *task, std::nullopt);
    const Engine::Arrival arrival{is_round ? backward_.get() : nullptr, !task->is_outermost()};
    if (reducer->on_gradient(slot, incoming, arrival)) state_.scheduler().launch_ready();
  });
  if (!had_round && has_round_) meet_other_groups();
}

void Group::on_output(WrapperId id, OutputHooks::Forward forward) {
  const bool had_round = has_round_;
  as_hook([&] {
    Reducer* reducer = state_.find(id);
    const std::optional<Task> task = Task::current();
    if (!reducer || !task) return;
    for (const auto& observer : reducer->observers()) observer->on_output();
    if (task->runs_whole_graph() || reducer->will_accumulate(*task)) {
      enter(*reducer, *task, forward);
    }
  });
  if (!had_round && has_round_) meet_other_groups();
}

// Returns whether the backward is a round for this wrapper.
bool Group::enter(Reducer& reducer, const Task& task, std::optional<OutputHooks::Forward> forward) {
  follow_backward(task);
  reducer.last_event = ++events_;
  Participation& part = reducer.part;
  if (part.sync == Sync::synced) return true;
  const bool is_first = part.sync == Sync::untouched;
  part.decide(*reducer.output_hooks, *backward_, forward);
  if (part.in_round) return true;
  const Engine::Traits& traits = reducer.engine().traits();
  const bool is_round = part.sync == Sync::synced || traits.reduces_always;
  if ((is_first || is_round) && reducer.is_on_device() && state_.process.is_capturing()) {
    part.sync = Sync::local;  // Not even a failed round can run now.
    if (traits.capture_error) throw Error(Error::Kind::usage, traits.capture_error);
    if (is_round) refuse_capture();
    // The graph records the addresses of the gradients, so they must stay where they are.
    for (const auto& slot : reducer.slot_table().slots()) slot->pin_gradients();
  }
  if (!is_round) return false;
  const Sync decided = std::exchange(part.sync, Sync::local);  // In case the round is refused.
  if (!admit_round(/*trains=*/true)) return false;
  part = {decided, /*in_round=*/true, /*has_backward=*/true};
  if (!has_round_.exchange(true) && are_others_in_graph(backward_->outermost().value_or(task))) {
    state_.scheduler().meet_other_group(/*may_have_launched=*/false);
  }
  state_.scheduler().enter(reducer);
  if (reducer.slot_table().has_sharded()) backward_->go_last();
  return true;
}

void Group::refuse_capture() {
  throw Error(Error::Kind::usage,
              "A round of gradient reduction cannot be captured in a CUDA graph, because the ranks "
              "settle it on the host. Capture submodules with torch.cuda.make_graphed_callables, "
              "or capture inside no_sync() and call reduce() after each replay.");
}

// Makes sure that the end of this task's outermost backward is reported.
void Group::follow_backward(const Task& task) {
  check_not_broken();
  if (backward_ && task.is_outermost() && backward_->belongs_to_another(task)) {
    if (backward_->is_running()) {
      throw Error(
          Error::Kind::usage,
          "Two threads run backward at once through wrappers of one process group, so "
          "their rounds have no order. Give each thread's model a process group of its own.");
    }
    on_backward_end(*std::shared_ptr(backward_), "");
  }
  if (!backward_) {
    set_backward(std::make_shared<BackwardEndHook>(
        number_, [weak = weak_from_this()](const BackwardEndHook& backward,
                                           std::optional<std::string> failure) {
          if (const auto group = weak.lock()) {
            group->as_hook([&] { group->on_backward_end(backward, std::move(failure)); });
          }
        }));
    self_ = shared_from_this();
    state_.phase = Phase::in_backward;
    state_.rank_status->enter(Activity::backward);
  }
  backward_->follow(task);
  round_thread_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  if (task.is_outermost()) round_task_.store(task.id(), std::memory_order_relaxed);
}

void Group::on_backward_end(const BackwardEndHook& backward, std::optional<std::string> failure) {
  if (&backward != backward_.get()) return;
  bool is_round = false, is_final = false;
  for (auto& [id, reducer] : state_.reducers) {
    reducer->part.decide_finally(*reducer->output_hooks, backward);
    is_round |= reducer->part.in_round;
    is_final |= reducer->part.sync == Sync::synced;
  }
  if (!is_round) return become_idle();
  run_rounds(failure ? std::optional(Failure{Failure::Cause::backward, *failure}) : std::nullopt,
             is_final ? Progress::final : Progress::accumulating);
}

}  // namespace bucketred
