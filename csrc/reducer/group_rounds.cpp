// How a group runs its rounds, and the calls that ask for one without a backward.
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "reducer/group.h"

namespace bucketred {

void Group::reduce(WrapperId id) {
  const Locked locked = lock_idle("reduce()");
  Reducer& reducer = state_.require(id, "reduce()");
  if (reducer.is_on_device() && state_.process.is_capturing()) refuse_capture();
  reducer.part.enlist();
  run_rounds(std::nullopt);
}

void Group::abort_step(WrapperId id, Failure::Cause cause) {
  const Locked locked = lock_idle("abort_step()");
  if (Reducer* reducer = state_.find(id)) reducer->part.enlist();
  const Voided before = state_.voided;
  run_rounds(Failure{cause, ""});
  if (cause == Failure::Cause::user) state_.voided = Voided::no;
  if (cause == Failure::Cause::waiting) state_.voided = before;
}

void Group::assemble(WrapperId id) {
  const Locked locked = lock_idle("A checkpoint, or a sharded optimizer's step,");
  Reducer& reducer = state_.require(id);
  if (state_.join_sync) {
    throw Error(Error::Kind::usage,
                "A checkpoint, or a sharded optimizer's step, needs all ranks, and inside join() "
                "some may have left the loop. Move it out of that context.");
  }
  const bool serves = reducer.engine().traits().has_collective_step;
  if (serves && reducer.needs_round()) reducer.part.enlist();
  run_rounds(std::nullopt, serves ? Progress::stepping : Progress::checkpointing);
}

void Group::meet_for_step() {
  const Locked locked = lock_idle("engine.step()");
  if (!state_.join_sync) run_rounds(std::nullopt, Progress::stepping);
}

bool Group::pass_boundary(bool join_requested) {
  const Locked locked = lock_idle("steps()");
  return run_round(std::nullopt, Progress::between_steps, join_requested).join_requested;
}

void Group::serve(JoinStatus join_status) {
  const Locked locked = lock_idle("join()");
  state_.clear_gradients();
  state_.join_status = join_status;
  admission_ = Admission::passed;
  run_round(std::nullopt, Progress::final);
}

// Once a round, before anything is launched. Returns false if it has thrown for this backward.
bool Group::admit_round(bool trains) {
  if (admission_ == Admission::due) {
    admission_ = Admission::under_way;
    try {
      check_not_forked();
      if (trains) state_.membership->check_quorum();
      if (state_.join_sync) state_.join_status = state_.join_sync();
    } catch (...) {
      admission_ = Admission::refused;
      throw;
    }
    admission_ = Admission::passed;
  }
  return admission_ != Admission::refused;
}

void Group::run_rounds(std::optional<Failure> failure, Progress progress) {
  // A rank that is behind this one will run another.
  for (bool is_ahead = true; is_ahead;) {
    const Round::Outcome outcome = run_round(std::exchange(failure, std::nullopt), progress);
    is_ahead =
        outcome.voided == Voided::no && outcome.least < std::min(progress, Progress::stepping);
  }
}

Round::Outcome Group::run_round(std::optional<Failure> failure, Progress progress,
                                bool join_requested) {
  has_round_ = false;
  const bool trains = progress < Progress::checkpointing;
  Round::Outcome outcome{.least = progress};
  auto not_run = c10::make_scope_exit([&] { become_idle(); });
  state_.rank_status->enter(backward_                             ? Activity::after_backward
                            : progress == Progress::final         ? Activity::round
                            : progress == Progress::between_steps ? Activity::boundary
                                                                  : Activity::assembly);
  if (!admit_round(trains)) return outcome;
  not_run.release();
  ++rounds_run_;
  Round round(state_, std::move(failure), progress, join_requested);
  while_busy([&] {
    round.prepare();
    state_.membership->run(state_, [&] { outcome = round.run(); }, trains);
  });
  after_round(outcome);
  if (outcome.error) std::rethrow_exception(outcome.error);
  return outcome;
}

// An error from Python here is the user's own, and breaks nothing.
void Group::after_round(const Round::Outcome& outcome) {
  const auto for_touched = [&](c10::function_ref<void(Reducer&)> action) {
    for (WrapperId id : outcome.touched) {
      if (Reducer* reducer = state_.find(id)) action(*reducer);
    }
  };
  if (outcome.saw_foreign_ordered) state_.scheduler().note_foreign_ordered();
  state_.voided = outcome.voided;
  if (!outcome.touched.empty()) state_.rank_status->note_round();
  on_sync_point();
  const bool is_void = outcome.voided != Voided::no;
  if (!is_void) {
    state_.phase = Phase::busy;  // So that no wrapper is closed meanwhile.
    state_.rank_status->enter(Activity::comm_hook);
    const auto done = c10::make_scope_exit([&] { become_idle(); });
    const c10::InferenceMode normal_tensors(false);
    const c10::NoGradGuard no_grad;
    for_touched([](Reducer& reducer) { reducer.run_after_round(); });
  }
  using enum ModuleCallbacks::Event;
  for_touched([&](Reducer& reducer) { reducer.notify(is_void ? round_voided : round_completed); });
}

}  // namespace bucketred
