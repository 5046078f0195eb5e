#include "diagnostics/recorder.h"

namespace bucketred {

Stats Recorder::stats(const Engine& engine, bool detail) const {
  Stats stats = stats_;
  stats.engine = engine.status();
  stats.shared_memory = context_.options.shared_memory;
  stats.waits = waits_.comparison();
  if (detail) {
    stats.findings = journal_.findings();
    stats.findings_as_of = journal_.ranks_as_of();
    stats.replans = replans_.recent();
  }
  return stats;
}

void Recorder::on_roster(const Roster& next) {
  roster_causes_ = journal_.is_adopted()
                       ? compare_rosters(context_.slot_table.roster().parameters, next.parameters)
                       : PlanCauses{{PlanCause::Kind::regroup}};
  journal_.adopt(next.parameters);
}

void Recorder::on_replan(const PlanCauses& causes) {
  replans_.add(causes.empty() ? std::exchange(roster_causes_, {}) : causes);
}

void Recorder::before_ledger(Section section, bool has_backward) {
  const std::vector<Slot*>& slots = context_.slot_table.parameters();
  std::vector<Journal::Observation> seen(slots.size());
  for (Index index = 0; index < slots.size(); ++index) {
    const Slot* slot = slots[index];
    if (!slot) continue;
    const bool given =
        slot->delivery != Slot::Delivery::none && !(has_backward && slot->holds_old_gradient());
    seen[index] = {given, !given && slot->tensor.requires_grad(),
                   given && slot->delivery == Slot::Delivery::late, slot->arrivals};
  }
  // A rank that has joined, or has no batch, lacks no parameter's gradient in particular.
  is_empty_ = !has_backward && std::ranges::none_of(seen, &Journal::Observation::given);
  if (is_empty_) seen.assign(slots.size(), {});
  journal_.report(std::move(seen), section);
  waits_.report(section);
}

void Recorder::after_ledger(const Section& section, bool is_final, double seconds_waited) {
  ControlChannel& channel = context_.transport.channel();
  const int64_t round = stats_.rounds + 1;
  replans_.set_round(round);
  waits_.review(section, seconds_waited, is_empty_, round, channel);
  journal_.review(section, is_final, round, channel);
  if (is_strict_) {
    journal_.enforce(section, channel);
  } else if (std::optional<std::string> warning = journal_.take_warning()) {
    context_.warnings.push_back(std::move(*warning));
  }
}

void Recorder::on_round_end(const RoundRecord& round) {
  constexpr size_t kRecent = 64;
  replans_.set_round(++stats_.rounds);
  stats_.aborted_rounds += round.aborted;
  stats_.totals.backward_seconds += round.backward_seconds;
  stats_.totals.exposed_seconds += round.exposed_seconds;
  for (const auto& [name, field] : kCounters) stats_.totals.counts.*field += round.counts.*field;
  if (stats_.recent.size() == kRecent) stats_.recent.pop_front();
  stats_.recent.push_back(round);
}

void Recorder::on_regroup() {
  journal_.start_over();
  waits_.start_over();
}

}  // namespace bucketred
