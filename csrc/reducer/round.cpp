#include "reducer/round.h"

#include <algorithm>

#include "autograd/marker.h"

namespace bucketred {

using Flag = Section::Flag;
using Launch = Engine::Launch;

void Round::prepare() {
  Scheduler& scheduler = group_.scheduler();
  if (failure_) scheduler.void_round();
  try {
    scheduler.quiesce(/*for_round=*/true);
  } catch (const c10::OutOfMemoryError& error) {
    // Another rank waits for a collective of this one's, and dropping the gradients makes room.
    failure_ ? clear_gradients() : fail_with(error);
    scheduler.quiesce(/*for_round=*/true);
  }
  // Not in `run`: a regroup replaces a process group whose collectives are counted.
  saw_foreign_ordered_ = scheduler.has_seen_foreign_ordered();
}

// 1. The scheduler sends what it holds. Each rank launches the buckets that the LaunchOrder lets
//    it, and packs the rest of the wrappers that its backward touched. A rank that has failed
//    clears its gradients, so it sends zeros.
// 2. The ranks exchange the ledger while those buckets travel. If a rank finds there a wrapper that
//    its own backward did not touch, it packs that too, and all exchange the ledger again. They
//    also repeat it if a rank that is still in backward has sent a notice in place of its ledger.
// 3. Each rank launches what is left. By now every rank has launched every bucket of every touched
//    wrapper, once, in one order, whatever went wrong anywhere.
// 4. If the ledger shows a failure, all ranks discard the sums. Otherwise each wrapper completes:
//    it hands back the means, and settles whatever else the ledger asks for.
Round::Outcome Round::run() {
  const autograd::Marker marker("bucketred::round");
  const auto began = std::chrono::steady_clock::now();
  if (has_cleared_ && !failure_) failure_ = {Failure::Cause::earlier, ""};
  if (failure_) clear_gradients();

  Ledger ledger = exchange_ledger();
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
  for (auto& [id, each] : group_.reducers) each->merged_payload = section_of(ledger, id).payload();
  Outcome outcome{.least = ledger.has(Ledger::Flag::accumulating) ? Progress::accumulating
                           : ledger.has(Ledger::Flag::final)      ? Progress::final
                                                                  : Progress::stepping,
                  .saw_foreign_ordered = ledger.has(Ledger::Flag::saw_foreign_ordered),
                  .join_requested = ledger.has(Ledger::Flag::join_requested)};
  check_in_one_call(ledger, outcome.least);
  outcome.touched = resolve_order(ledger);
  if (!ledger.has(Ledger::Flag::failed) && enlist_absent(ledger)) ledger.exchange(group_.channel());

  const bool is_void = ledger.has(Ledger::Flag::failed);
  if (is_void) clear_gradients();
  for (WrapperId id : outcome.touched) {
    reducer(id).engine().launch(is_void ? Launch::one_at_a_time : Launch::all);
  }

  outcome.error = own_error_;
  complete(ledger, waited.count(), outcome);
  group_.scheduler().end_round();
  remove_closed(ledger);
  return outcome;
}

Ledger Round::exchange_ledger() {
  for (;;) {
    Ledger ledger = write_ledger();
    const autograd::Marker marker("bucketred::ledger");
    if (group_.notices.exchange(group_.channel(), ledger)) {
      reducer(group_.launch_order.predicted().at(group_.notices.count() - 1)).part.in_round = true;
    }
    if (!ledger.has(Ledger::Flag::in_backward)) return ledger;
  }
}

Ledger Round::write_ledger() {
  Ledger ledger = group_.empty_ledger();
  report_to(ledger, /*launch=*/true);
  for (const auto& [id, each] : group_.reducers) {
    Section section = section_of(ledger, id);
    section.set(Flag::closed, each->is_closed());
    section.set(each->part.in_round ? Flag::touched : Flag::absent);
    section.set(Flag::has_backward, each->part.has_backward);
    section.set_payload(each->payload);
    if (!each->part.in_round) continue;
    section.set_finish_order(std::ranges::count_if(group_.reducers, [&](const auto& other) {
      return other.second->part.in_round && other.second->last_event < each->last_event;
    }));
  }
  ledger.set(Ledger::Flag::saw_foreign_ordered, saw_foreign_ordered_);
  ledger.set(Ledger::Flag::accumulating, progress_ == Progress::accumulating);
  ledger.set(Ledger::Flag::final, progress_ == Progress::final);
  ledger.set(Ledger::Flag::checkpointing, progress_ == Progress::checkpointing);
  ledger.set(Ledger::Flag::between_steps, progress_ == Progress::between_steps);
  ledger.set(Ledger::Flag::join_requested, join_requested_);
  return ledger;
}

void Round::report_to(Ledger& ledger, bool launch) {
  std::vector<WrapperId> reporting;
  for (const auto& [id, each] : group_.reducers) {
    if (!each->part.in_round) continue;
    each->end_backward();
    reporting.push_back(id);
  }
  for (WrapperId id : reporting) unless_failed([&] { reducer(id).begin_round(); });
  group_.scheduler().drain([&](c10::function_ref<void()> action) { unless_failed(action); });
  const size_t announced = group_.notices.count();
  unless_failed([&] {
    group_.launch_as_predicted([&](Reducer& each, size_t position) {
      const bool may_leave = launch && (position < announced || !group_.needs_notices());
      return may_leave && each.engine().launch(Launch::all);
    });
    for (WrapperId id : reporting) reducer(id).report(section_of(ledger, id));
  });
  ledger.set(Ledger::Flag::failed, failure_.has_value());
  // A peer that syncs its device with a bucket in flight cannot reach the ledger until we match it.
  if (failure_ && launch) {
    for (WrapperId id : std::span(group_.launch_order.predicted()).first(announced)) {
      reducer(id).engine().launch(Launch::one_at_a_time);
    }
  }
}

// A rank that saves, loads or is between two steps cannot serve the others' rounds.
void Round::check_in_one_call(Ledger& ledger, Progress least) {
  const bool trains = least != Progress::stepping;
  if (ledger.has(Ledger::Flag::checkpointing) + ledger.has(Ledger::Flag::between_steps) + trains <
      2)
    return;
  ledger.set(Ledger::Flag::failed);
  if (progress_ == Progress::checkpointing) {
    fail({Failure::Cause::mismatch,
          "a checkpoint was saved or loaded while the others went on training. Call save() and "
          "load() on every rank"});
  } else if (progress_ == Progress::between_steps && trains) {
    fail({Failure::Cause::mismatch,
          "steps() has gone on to the next step while the others were in a round. A rank that "
          "runs no backward in a step must call model.reduce() or model.abort_step()"});
  }
}

// Returns whether any rank was absent from a touched wrapper. Reporting twice does no harm.
bool Round::enlist_absent(Ledger& ledger) {
  bool any = false;
  for (auto& [id, each] : group_.reducers) {
    const Section section = section_of(ledger, id);
    if (!section.has(Flag::touched)) continue;
    any |= section.has(Flag::absent);
    each->part.in_round = true;
  }
  if (any) report_to(ledger, /*launch=*/false);
  return any;
}

std::vector<WrapperId> Round::resolve_order(Ledger& ledger) {
  std::vector<WrapperId> touched;
  for (const auto& [id, each] : group_.reducers) {
    if (section_of(ledger, id).has(Flag::touched)) touched.push_back(id);
  }
  if (touched.empty()) return {};  // An optimizer's step is no part of the order's patterns.
  std::ranges::stable_sort(touched, {},
                           [&](WrapperId id) { return section_of(ledger, id).finish_order(); });
  return group_.launch_order.resolve(touched);
}

void Round::complete(Ledger& ledger, double seconds_waited, Outcome& outcome) {
  auto next = outcome.touched.begin();
  try {
    if (ledger.has(Ledger::Flag::failed)) throw explain_failure();
    for (WrapperId id : outcome.touched) reducer(id).keep_originals();
    for (; next != outcome.touched.end(); ++next) {
      const Section section = section_of(ledger, *next);
      reducer(*next).has_run_backward |= section.has(Flag::has_backward);
      if (!section.has(Flag::closed)) {
        reducer(*next).complete(section, outcome.least != Progress::accumulating, seconds_waited);
      } else if (section.any(Section::Mark::packed)) {
        throw Error(Error::Kind::mismatch,
                    "This backward reaches a bucketred.DDP that some ranks have deleted. Keep the "
                    "wrapper on every rank for as long as any rank trains its module.");
      } else {
        reducer(*next).abandon();
      }
    }
  } catch (const Error& error) {
    if (error.is_fatal()) throw;
    for (; next != outcome.touched.end(); ++next) reducer(*next).abandon();
    clear_gradients();
    outcome.voided = Voided::here;
    if (!failure_ || failure_->cause == Failure::Cause::mismatch ||
        failure_->cause == Failure::Cause::earlier) {
      outcome.voided = Voided::announced;
      outcome.error = std::current_exception();
    }
  }
}

// Garbage collection frees a wrapper at a different time on each rank. It leaves all at once.
void Round::remove_closed(Ledger& ledger) {
  std::vector<WrapperId> closed;
  for (const auto& [id, each] : group_.reducers) {
    if (section_of(ledger, id).has(Flag::closed)) closed.push_back(id);
  }
  for (WrapperId id : closed) {
    group_.launch_order.remove(id);
    group_.reducers.extract(id).mapped()->close();
  }
}

Section Round::section_of(Ledger& ledger, WrapperId id) const {
  return ledger.section(std::distance(group_.reducers.begin(), group_.reducers.find(id)));
}

void Round::unless_failed(c10::function_ref<void()> action) {
  try {
    if (!failure_) action();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::mismatch) throw;
    fail({Failure::Cause::mismatch, error.what()});
  } catch (const std::exception& error) {
    // Most likely there was no memory for a bucket, and clearing the gradients makes room.
    fail_with(error);
  }
}

void Round::fail(Failure failure) {
  failure_ = std::move(failure);
  clear_gradients();
}

// `error` is being handled. It is thrown again when the round is over.
void Round::fail_with(const std::exception& error) {
  own_error_ = group_.process.take_exception();
  const std::string text = error.what();
  fail({Failure::Cause::backward, text.substr(0, text.find('\n'))});
}

void Round::clear_gradients() {
  has_cleared_ = true;
  group_.scheduler().void_round();
  group_.clear_gradients();
}

Error Round::explain_failure() {
  constexpr size_t kLongestDetail = 400, kShown = 4;
  const std::string mine =
      failure_ ? static_cast<char>(failure_->cause) + failure_->detail.substr(0, kLongestDetail)
               : "";
  Error::Kind kind = Error::Kind::step_aborted;
  std::string message;
  size_t shown = 0;
  for (const Answer& answer :
       all_gather_bytes_by_label(group_.channel(), {"the report of a failed step"}, mine)) {
    if (answer.text.empty() || ++shown > kShown) continue;
    const std::string ranks = name_ranks(answer.ranks), detail = answer.text.substr(1);
    switch (static_cast<Failure::Cause>(answer.text.front())) {
      case Failure::Cause::backward:
        message += "Backward raised on " + ranks + (detail.empty() ? ". " : " (" + detail + "). ");
        break;
      case Failure::Cause::user:
        message += "abort_step() was called on " + ranks + ". ";
        break;
      case Failure::Cause::waiting:
        message += "This rank called abort_step() after its last backward, when " + ranks +
                   " had gone on. It has their weights and optimizer state now. ";
        break;
      case Failure::Cause::mismatch:
        message += "On " + ranks + ", " + detail + ". ";
        kind = Error::Kind::mismatch;
        break;
      case Failure::Cause::earlier:
        message += "The step had been voided on " + ranks + " when a rank was lost. ";
        break;
    }
  }
  return {kind, message +
                    "This step's gradients are cleared on every rank: skip the optimizer "
                    "step and go on with the next batch."};
}

}  // namespace bucketred
