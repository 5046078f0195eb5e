#include "reducer/round.h"

#include <algorithm>

#include "autograd/marker.h"

namespace bucketred {

using Flag = Section::Flag;

Failure Failure::of(const std::exception& error) {
  const std::string text = error.what();
  return {Cause::backward, text.substr(0, text.find('\n'))};
}

Ledger blank_ledger(const Wrappers& wrappers) {
  std::vector<size_t> sizes;
  for (const auto& [id, wrapper] : wrappers) sizes.push_back(wrapper.reducer->size());
  return Ledger(sizes);
}

bool needs_notices(const Wrappers& wrappers) {
  return std::ranges::any_of(wrappers,
                             [](const auto& pair) { return pair.second.reducer->is_ordered(); });
}

// 0. If the group has sharded wrappers, the courier finishes with their gradients.
// 1. Each rank launches the buckets that the schedule lets it, and packs the rest of the wrappers
//    that its backward touched. A rank that has failed clears its gradients, so it sends zeros.
// 2. The ranks exchange the ledger while those buckets travel. If a rank finds there a wrapper that
//    its own backward did not touch, it packs that too, and all exchange the ledger again. So they
//    do if a rank that is still in backward has sent a notice instead.
// 3. Each rank launches what is left. By now every rank has launched every bucket of every touched
//    wrapper, once, in one order, whatever went wrong anywhere.
// 4. If the ledger shows a failure, all ranks discard the sums. Otherwise each wrapper completes:
//    it hands back the means, and settles whatever else the ledger asks for.
RoundEnd::Outcome RoundEnd::run(std::optional<Failure> failure, Progress progress, Foreign foreign,
                                bool join_requested) {
  const autograd::Marker marker("bucketred::round");
  const auto began = std::chrono::steady_clock::now();
  foreign_ = foreign;
  courier_.open();
  if (failure) fail(std::move(*failure), nullptr);

  Ledger ledger = exchange_ledger(progress, join_requested);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
  for (auto& [id, wrapper] : wrappers_) wrapper.merged_rider = section_of(ledger, id).rider();
  outcome_.join_requested = ledger.has(Ledger::Flag::join_requested);
  outcome_.least = ledger.has(Ledger::Flag::accumulating) ? Progress::accumulating
                   : ledger.has(Ledger::Flag::final)      ? Progress::final
                                                          : Progress::stepping;
  check_in_one_call(ledger, progress);
  const std::vector<WrapperId> order = launch_order(ledger);
  outcome_.touched = order;
  outcome_.crowded = ledger.has(Ledger::Flag::crowded);
  if (!ledger.has(Ledger::Flag::failed) && enlist_absent(ledger)) ledger.exchange(channel_);
  const bool is_void = ledger.has(Ledger::Flag::failed);
  if (is_void) clear_gradients();
  for (WrapperId id : order) {
    Engine& policy = wrappers_.at(id).reducer->policy();
    is_void ? policy.launch_all_frugally() : policy.launch_all();
  }

  auto next = order.begin();
  try {
    if (is_void) throw explain_failure();
    for (WrapperId id : order) wrappers_.at(id).reducer->keep_originals();
    for (; next != order.end(); ++next) {
      const Section section = section_of(ledger, *next);
      Reducer& reducer = *wrappers_.at(*next).reducer;
      wrappers_.at(*next).is_watched |= section.has(Flag::watched);
      if (!section.has(Flag::closed)) {
        const bool is_final = outcome_.least != Progress::accumulating;
        reducer.keep_journal(section, is_final, waited.count());
        reducer.complete(section, is_final);
      } else if (section.any(Section::Mark::packed)) {
        throw Error(Error::Kind::mismatch,
                    "This backward reaches a bucketred.DDP that some ranks have deleted. Keep the "
                    "wrapper on every rank for as long as any rank trains its module.");
      } else {
        reducer.abandon();
      }
    }
  } catch (const Error& error) {
    if (error.is_fatal()) throw;
    for (; next != order.end(); ++next) wrappers_.at(*next).reducer->abandon();
    clear_gradients();
    outcome_.voided = Voided::here;
    if (!failure_ || failure_->cause == Failure::Cause::mismatch ||
        failure_->cause == Failure::Cause::earlier) {
      outcome_.voided = Voided::announced;
      outcome_.error = std::current_exception();
    }
  }

  courier_.close();

  // Garbage collection frees a wrapper at a different time on each rank. It leaves all at once.
  std::vector<WrapperId> closed;
  for (const auto& [id, wrapper] : wrappers_) {
    if (section_of(ledger, id).has(Flag::closed)) closed.push_back(id);
  }
  for (WrapperId id : closed) {
    schedule_.remove(id);
    wrappers_.extract(id).mapped().reducer->close();
  }
  return std::move(outcome_);
}

// A rank that is apart, or between two steps, cannot serve the others' rounds.
void RoundEnd::check_in_one_call(Ledger& ledger, Progress progress) {
  const bool trains = outcome_.least != Progress::stepping;
  const bool is_any_between = ledger.has(Ledger::Flag::between);
  if (ledger.has(Ledger::Flag::apart) + is_any_between + trains < 2) return;
  ledger.set(Ledger::Flag::failed);
  if (progress == Progress::apart) {
    fail({Failure::Cause::mismatch,
          "a checkpoint was saved or loaded while the others went on training. Call save() and "
          "load() on every rank"},
         nullptr);
  } else if (progress == Progress::between && trains) {
    fail({Failure::Cause::mismatch,
          "steps() has gone on to the next step while the others were in a round. A rank that "
          "runs no backward in a step must call model.reduce() or model.abort_step()"},
         nullptr);
  }
}

std::optional<Failure> RoundEnd::failure() const {
  return failure_ || !has_cleared_ ? failure_ : Failure{Failure::Cause::earlier, ""};
}

Ledger RoundEnd::exchange_ledger(Progress progress, bool join_requested) {
  for (;;) {
    Ledger ledger = write_ledger(progress, join_requested);
    const autograd::Marker marker("bucketred::ledger");
    if (notices_.exchange(channel_, ledger)) {
      wrappers_.at(schedule_.predicted().at(notices_.count() - 1)).in_round = true;
    }
    if (!ledger.has(Ledger::Flag::in_backward)) return ledger;
  }
}

Ledger RoundEnd::write_ledger(Progress progress, bool join_requested) {
  Ledger ledger = blank_ledger(wrappers_);
  report_to(ledger, /*launch=*/true);
  for (const auto& [id, wrapper] : wrappers_) {
    Section section = section_of(ledger, id);
    section.set(Flag::closed, wrapper.reducer->is_closed());
    section.set(wrapper.in_round ? Flag::touched : Flag::absent);
    section.set(Flag::watched, wrapper.has_entered);
    section.set_rider(wrapper.rider);
    if (!wrapper.in_round) continue;
    section.set_turn(std::ranges::count_if(wrappers_, [&](const auto& other) {
      return other.second.in_round && other.second.last_event < wrapper.last_event;
    }));
  }
  ledger.set(Ledger::Flag::crowded, foreign_.in_backward != 0 || foreign_.in_earlier_backward);
  ledger.set(Ledger::Flag::accumulating, progress == Progress::accumulating);
  ledger.set(Ledger::Flag::final, progress == Progress::final);
  ledger.set(Ledger::Flag::apart, progress == Progress::apart);
  ledger.set(Ledger::Flag::between, progress == Progress::between);
  ledger.set(Ledger::Flag::join_requested, join_requested);
  return ledger;
}

template <typename Action>
void RoundEnd::unless_failed(const Action& action) {
  try {
    if (!failure_) action();
  } catch (const std::exception&) {
    fail(std::current_exception());
  }
}

void RoundEnd::report_to(Ledger& ledger, bool launch) {
  std::vector<std::pair<const Wrapper*, Section>> reporting;
  for (const auto& [id, wrapper] : wrappers_) {
    if (!wrapper.in_round) continue;
    wrapper.reducer->end_backward();
    reporting.emplace_back(&wrapper, section_of(ledger, id));
  }
  unless_failed([&] {
    for (auto& [wrapper, section] : reporting) {
      wrapper->reducer->begin_round();
      wrapper->reducer->policy().hand_in();
    }
  });
  const std::exception_ptr error = courier_.finish(channel_, foreign_.since_last_round);
  if (error && !failure_) fail(error);
  unless_failed([&] {
    if (launch) {
      launch_as_predicted(wrappers_, schedule_, [&](Reducer& reducer, size_t place) {
        if (place >= notices_.count() && needs_notices(wrappers_)) return false;
        reducer.policy().launch_all();
        return true;
      });
    }
    for (auto& [wrapper, section] : reporting)
      wrapper->reducer->report(section, wrapper->has_entered);
  });
  ledger.set(Ledger::Flag::failed, failure_.has_value());
  // A peer that syncs its device with a bucket in flight cannot reach the ledger until we match it.
  if (failure_ && launch) {
    for (WrapperId id : std::span(schedule_.predicted()).first(notices_.count())) {
      wrappers_.at(id).reducer->policy().launch_all_frugally();
    }
  }
}

void RoundEnd::fail(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::mismatch) throw;
    fail({Failure::Cause::mismatch, error.what()}, nullptr);
  } catch (const std::exception& error) {
    // Most likely there was no memory for a bucket, and clearing the gradients makes room.
    fail(Failure::of(error), thrown);
  }
}

void RoundEnd::fail(Failure failure, std::exception_ptr error) {
  failure_ = std::move(failure);
  outcome_.error = own_error_ = std::move(error);
  clear_gradients();
}

// Returns whether any rank was absent from a touched wrapper. Reporting twice does no harm.
bool RoundEnd::enlist_absent(Ledger& ledger) {
  bool any = false;
  for (auto& [id, wrapper] : wrappers_) {
    const Section section = section_of(ledger, id);
    if (!section.has(Flag::touched)) continue;
    any |= section.has(Flag::absent);
    wrapper.in_round = true;
  }
  if (any) report_to(ledger, /*launch=*/false);
  return any;
}

std::vector<WrapperId> RoundEnd::launch_order(Ledger& ledger) {
  std::vector<WrapperId> touched;
  for (const auto& [id, wrapper] : wrappers_) {
    if (section_of(ledger, id).has(Flag::touched)) touched.push_back(id);
  }
  if (touched.empty()) return {};  // An optimizer's step is no part of the schedule's patterns.
  std::ranges::stable_sort(touched, {},
                           [&](WrapperId id) { return section_of(ledger, id).turn(); });
  return schedule_.resolve(touched);
}

Section RoundEnd::section_of(Ledger& ledger, WrapperId id) const {
  return ledger.section(std::distance(wrappers_.begin(), wrappers_.find(id)));
}

Error RoundEnd::explain_failure() {
  constexpr size_t kLongestDetail = 400, kShown = 4;
  const std::string mine =
      failure_ ? static_cast<char>(failure_->cause) + failure_->detail.substr(0, kLongestDetail)
               : "";
  Error::Kind kind = Error::Kind::step_aborted;
  std::string message;
  size_t shown = 0;
  for (const Answer& answer :
       all_gather_bytes_by_label(channel_, {"the report of a failed step"}, mine)) {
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

void RoundEnd::clear_gradients() {
  has_cleared_ = true;
  courier_.void_round();
  for (const auto& [id, wrapper] : wrappers_) wrapper.reducer->clear_gradients();
}

}  // namespace bucketred
