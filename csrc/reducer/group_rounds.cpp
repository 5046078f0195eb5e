// How a group runs its rounds, and the calls that ask for one without a backward.
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "reducer/group.h"

namespace bucketred {

void Group::reduce(WrapperId id) {
  const Lock lock = lock_for_user("reduce()");
  Wrapper& wrapper = require(id, "reduce()");
  if (wrapper.reducer->is_on_device() && process_->is_capturing()) refuse_capture();
  wrapper.enlist();
  run_rounds(std::nullopt);
}

void Group::abort_step(WrapperId id, Failure::Cause cause) {
  const Lock lock = lock_for_user("abort_step()");
  if (Wrapper* wrapper = find(id)) wrapper->enlist();
  const Voided before = voided_;
  run_rounds(Failure{cause, ""});
  if (cause == Failure::Cause::user) voided_ = Voided::no;
  if (cause == Failure::Cause::waiting) voided_ = before;
}

void Group::assemble(WrapperId id) {
  const Lock lock = lock_for_user("A checkpoint, or a sharded optimizer's step,");
  Wrapper& wrapper = require(id, "it");
  if (join_sync_) {
    throw Error(Error::Kind::usage,
                "A checkpoint, or a sharded optimizer's step, needs all ranks, and inside join() "
                "some may have left the loop. Move it out of that context.");
  }
  if (wrapper.reducer->options().stage == 0) return run_rounds(std::nullopt, Progress::apart);
  if (wrapper.reducer->needs_round()) wrapper.enlist();
  run_rounds(std::nullopt, Progress::stepping);
}

void Group::meet_for_step() {
  const Lock lock = lock_for_user("engine.step()");
  if (!join_sync_) run_rounds(std::nullopt, Progress::stepping);
}

bool Group::pass_boundary(bool join_requested) {
  const Lock lock = lock_for_user("steps()");
  return run_round(std::nullopt, Progress::between, join_requested).join_requested;
}

void Group::set_join_sync(std::function<Attendance()> join_sync) {
  const Lock lock(mutex_);
  if (join_sync && turns_.is_in_use()) {
    throw Error(Error::Kind::usage,
                "On this back end, a rank that has joined could not serve the weights of the stage "
                "3 model on the same process group. In place of join(), let a rank that has no "
                "batch call model.reduce().");
  }
  join_sync_ = std::move(join_sync);
}

void Group::serve(Attendance attendance) {
  const Lock lock = lock_for_user("join()");
  for (const auto& [id, wrapper] : wrappers_) wrapper.reducer->clear_gradients();
  attendance_ = attendance;
  join_sync_state_ = JoinSync::passed;
  run_round(std::nullopt, Progress::final);
}

// Returns false if it has thrown before, for the same backward.
bool Group::call_roll(bool trains) {
  if (join_sync_state_ == JoinSync::due) {
    join_sync_state_ = JoinSync::under_way;
    try {
      check_not_forked();
      if (transactions_ && trains) transactions_->check_quorum();
      if (join_sync_) attendance_ = join_sync_();
    } catch (...) {
      join_sync_state_ = JoinSync::refused;
      throw;
    }
    join_sync_state_ = JoinSync::passed;
  }
  return join_sync_state_ != JoinSync::refused;
}

void Group::run_rounds(std::optional<Failure> failure, Progress progress) {
  // A rank that is behind this one will run another.
  for (bool is_ahead = true; is_ahead;) {
    const RoundEnd::Outcome outcome = run_round(std::exchange(failure, std::nullopt), progress);
    is_ahead =
        outcome.voided == Voided::no && outcome.least < std::min(progress, Progress::stepping);
  }
}

RoundEnd::Outcome Group::run_round(std::optional<Failure> failure, Progress progress,
                                   bool join_requested) {
  has_round_ = false;
  const bool trains = progress < Progress::apart;
  RoundEnd::Outcome outcome;
  outcome.least = progress;
  auto not_run = c10::make_scope_exit([&] { become_idle(); });
  rank_status_->go(watch_                          ? Place::after_backward
                   : progress == Progress::final   ? Place::round
                   : progress == Progress::between ? Place::boundary
                                                   : Place::assembly);
  if (!call_roll(trains)) return outcome;
  not_run.release();
  ++rounds_run_;
  if (turns_.is_in_use()) {  // The ranks that are still in backward send gradients in their turns.
    courier_.open();
    if (failure) courier_.void_round();
  }
  std::exception_ptr own_error;
  std::optional<Foreign> foreign;
  const auto attempt = [&] {
    // Once for all attempts, since a regroup replaces a group whose collectives are counted.
    if (!foreign) foreign = overlap_.review_backward();
    RoundEnd end(wrappers_, schedule_, notices_, courier_, channel());
    const auto for_next_attempt = c10::make_scope_exit([&] {
      failure = end.failure();
      if (end.own_error()) own_error = end.own_error();
    });
    outcome = end.run(failure, progress, *foreign, join_requested);
  };
  while_busy(attempt, trains, [&](const std::exception& error) {
    if (!failure) own_error = std::current_exception();
    failure = failure.value_or(Failure::of(error));
    courier_.void_round();
    for (const auto& [id, wrapper] : wrappers_) wrapper.reducer->clear_gradients();
  });
  if (!outcome.error) outcome.error = own_error;
  if (outcome.crowded) overlap_.note_crowding();
  voided_ = outcome.voided;
  note_round(outcome);
  const bool is_void = outcome.voided != Voided::no;
  come_to_rest();
  if (!is_void) run_hooks(outcome.touched);
  for (WrapperId id : outcome.touched) {
    const auto event = is_void ? Owner::Event::round_voided : Owner::Event::round_completed;
    if (Wrapper* wrapper = find(id)) wrapper->reducer->notify_owner(event);
  }
  if (outcome.error) std::rethrow_exception(outcome.error);
  return outcome;
}

void Group::note_round(const RoundEnd::Outcome& outcome) {
  for (WrapperId id : outcome.touched) {
    if (Wrapper* wrapper = find(id)) {
      const auto [forwards, is_a_step] = wrapper->forwards.end_round();
      rank_status_->note_dropped(forwards, is_a_step);
    }
  }
  if (!outcome.touched.empty()) rank_status_->note_round();
}

// Busy, so that no wrapper is closed meanwhile. An error here is the hook's own, and breaks
// nothing.
void Group::run_hooks(const std::vector<WrapperId>& ids) {
  state_ = State::busy;
  rank_status_->go(Place::comm_hook);
  const auto done = c10::make_scope_exit([&] { become_idle(); });
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  for (WrapperId id : ids) {
    if (Wrapper* wrapper = find(id)) wrapper->reducer->run_hook();
  }
}

}  // namespace bucketred
