// How a group turns the events of a backward into a round.
#include "reducer/group.h"
#include "reducer/neighbours.h"

namespace bucketred {

using autograd::BackwardEndHook;
using autograd::OutputHooks;
using autograd::Task;
using Part = Wrapper::Part;

namespace {

constexpr char kCannotCapture[] =
    "A round of gradient reduction cannot be captured in a CUDA graph, because the ranks "
    "settle it on the host. Capture submodules with torch.cuda.make_graphed_callables, or "
    "capture inside no_sync() and call reduce() after each replay.";

constexpr char kCannotCaptureShards[] =
    "The backward of a sharded model cannot be captured in a CUDA graph, because its gradients are "
    "freed as they leave. Capture submodules with torch.cuda.make_graphed_callables.";

bool is_synced(const Wrappers::value_type& pair) { return pair.second.part == Part::synced; }
bool is_in_round(const Wrappers::value_type& pair) { return pair.second.in_round; }

}  // namespace

void Group::refuse_capture() { throw Error(Error::Kind::usage, kCannotCapture); }

void Group::on_arrival(WrapperId id, Slot& slot, const at::Tensor& incoming) {
  const bool had_round = has_round_;
  as_hook([&] {
    Wrapper* wrapper = find(id);
    const std::optional<Task> task = Task::current();
    if (!wrapper || !task) return;
    if (!enter(*wrapper, *task, std::nullopt)) {
      return wrapper->reducer->arrive_locally(slot, incoming);
    }
    wrapper->reducer->arrive(slot, incoming, !task->is_outermost());
    advance(*wrapper, slot);
    if (courier_.is_full()) flush();
  });
  if (!had_round && has_round_) meet_neighbours();
}

void Group::on_output_hook(WrapperId id, OutputHooks::Forward forward) {
  const bool had_round = has_round_;
  as_hook([&] {
    Wrapper* wrapper = find(id);
    const std::optional<Task> task = Task::current();
    if (!wrapper || !task) return;
    if (const auto* node = autograd::current_node())
      wrapper->forwards.reach(autograd::number_of(*node));
    if (task->runs_whole_graph() || wrapper->reducer->will_accumulate(*task)) {
      enter(*wrapper, *task, forward);
    }
  });
  if (!had_round && has_round_) meet_neighbours();
}

// Returns whether the backward is a round for this wrapper.
bool Group::enter(Wrapper& wrapper, const Task& task, std::optional<OutputHooks::Forward> forward) {
  watch_backward(task);
  wrapper.last_event = ++events_;
  if (wrapper.part == Part::synced) return true;
  const bool is_first = wrapper.part == Part::untouched;
  wrapper.decide(*watch_, forward);
  if (wrapper.in_round) return true;
  const bool is_round = wrapper.part == Part::synced || wrapper.reducer->policy().reduces_always();
  if ((is_first || is_round) && wrapper.reducer->is_on_device() && process_->is_capturing()) {
    wrapper.part = Part::local;  // Not even a failed round can run now.
    if (wrapper.reducer->options().stage > 0) throw Error(Error::Kind::usage, kCannotCaptureShards);
    if (is_round) refuse_capture();
    wrapper.reducer->pin_gradients();
  }
  if (!is_round) return false;
  const Part part = std::exchange(wrapper.part, Part::local);
  if (!call_roll(/*trains=*/true)) return false;
  wrapper.part = part;
  wrapper.in_round = wrapper.has_entered = true;
  if (!has_round_.exchange(true) &&
      neighbours::are_in_graph(number_, watch_->outermost().value_or(task))) {
    overlap_.note_neighbour();
  }
  begin_round(wrapper);
  return true;
}

void Group::watch_backward(const Task& task) {
  if (state_ == State::broken) throw Error(Error::Kind::peer_lost, why_broken_);
  if (watch_ && task.is_outermost() && watch_->belongs_to_another(task)) {
    if (watch_->is_running()) {
      throw Error(
          Error::Kind::usage,
          "Two threads run backward at once through wrappers of one process group, so "
          "their rounds have no order. Give each thread's model a process group of its own.");
    }
    on_backward_end(*std::shared_ptr(watch_), "");
  }
  if (!watch_) {
    set_watch(std::make_shared<BackwardEndHook>(
        number_, [weak = weak_from_this()](const BackwardEndHook& watch,
                                           std::optional<std::string> failure) {
          if (const auto group = weak.lock()) {
            group->as_hook([&] { group->on_backward_end(watch, std::move(failure)); });
          }
        }));
    self_ = shared_from_this();
    state_ = State::in_backward;
    rank_status_->go(Place::backward);
  }
  watch_->follow(task);
  round_thread_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  if (task.is_outermost()) round_task_.store(task.id(), std::memory_order_relaxed);
}

void Group::begin_round(Wrapper& wrapper) {
  Reducer& reducer = *wrapper.reducer;
  turns_.is_in_use() ? courier_.open() : courier_.announce(channel());
  reducer.begin_round();
  if (reducer.inventory().has_sharded()) watch_->go_last();
  overlap_.begin_round(reducer);
}

void Group::flush() {
  if (turns_.is_in_use()) return turns_.flush();
  if (overlap_.neighbour_holds_shards()) courier_.note_held_for_neighbour();
  courier_.flush(channel(), overlap_.traffic());
}

void Group::advance(Wrapper& wrapper, const Slot& arrived) {
  if (!wrapper.surveyed) {
    const std::optional<Task> outermost = watch_->outermost();
    if (!outermost) return;
    wrapper.surveyed = true;
    wrapper.reducer->policy().survey(*outermost);
  }
  if (!wrapper.reducer->policy().pack_ready(arrived)) return;
  launch_as_predicted(wrappers_, schedule_, [&](Reducer& reducer, size_t place) {
    return may_launch_early(reducer, place) && reducer.policy().launch_packed();
  });
}

// If so, the other ranks have been sent a notice where they need one.
bool Group::may_launch_early(const Reducer& reducer, size_t place) {
  if (!overlap_.allows(reducer, attendance_)) return false;
  if (place == notices_.count() && needs_notices(wrappers_)) {
    notices_.post(channel(), blank_ledger(wrappers_));
  }
  return true;
}

void Group::on_backward_end(const BackwardEndHook& watch, std::optional<std::string> failure) {
  if (&watch != watch_.get()) return;
  for (auto& [id, wrapper] : wrappers_) wrapper.decide_finally(watch);
  if (std::ranges::none_of(wrappers_, is_in_round)) return become_idle();
  run_rounds(failure ? std::optional(Failure{Failure::Cause::backward, *failure}) : std::nullopt,
             std::ranges::any_of(wrappers_, is_synced) ? Progress::final : Progress::accumulating);
}

}  // namespace bucketred
