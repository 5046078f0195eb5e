#pragma once

#include <deque>

#include "diagnostics/journal.h"
#include "diagnostics/waits.h"
#include "reducer/engine.h"

namespace bucketred {

inline constexpr std::pair<const char*, int64_t Counts::*> kCounters[] = {
    {"arrivals", &Counts::arrivals},
    {"repeated_arrivals", &Counts::repeated_arrivals},
    {"late_gradients", &Counts::late_gradients},
    {"missing_gradients", &Counts::missing_gradients},
    {"unused_gradients", &Counts::unused_gradients},
    {"early_launches", &Counts::early_launches},
    {"bytes_sent", &Counts::bytes_sent},
    {"bytes_resent", &Counts::bytes_resent},
};

// What `stats()` shows.
struct Stats {
  int64_t rounds = 0, aborted_rounds = 0;
  RoundRecord totals;
  std::deque<RoundRecord> recent;
  Engine::Status engine;
  bool shared_memory = false;
  Waits::Comparison waits;

  // The detail, which speaks of all ranks.
  std::vector<Finding> findings;
  int64_t findings_as_of = 0;
  std::deque<Replan> replans;
};

// Keeps one wrapper's history for `stats()` and `explain()`, and warns of parameters that never get
// a gradient. Used under the group's lock.
class Recorder final : public RoundObserver {
 public:
  // If `is_strict`, it throws where it would warn, and for a gradient that arrives twice.
  Recorder(const EngineContext& context, bool is_strict)
      : context_(context), is_strict_(is_strict) {}

  Stats stats(const Engine& engine, bool detail) const {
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

  void on_roster(const Roster& next) override {
    roster_causes_ = journal_.is_adopted()
                         ? compare_rosters(context_.slot_table.roster().parameters, next.parameters)
                         : PlanCauses{{PlanCause::Kind::regroup}};
    journal_.adopt(next.parameters);
  }

  void on_replan(const PlanCauses& causes) override {
    replans_.add(causes.empty() ? std::exchange(roster_causes_, {}) : causes);
  }

  void before_ledger(Section section, bool has_backward) override {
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

  void after_ledger(const Section& section, bool is_final, double seconds_waited) override {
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

  void on_round_end(const RoundRecord& round) override {
    constexpr size_t kRecent = 64;
    replans_.set_round(++stats_.rounds);
    stats_.aborted_rounds += round.aborted;
    stats_.totals.backward_seconds += round.backward_seconds;
    stats_.totals.exposed_seconds += round.exposed_seconds;
    for (const auto& [name, field] : kCounters) stats_.totals.counts.*field += round.counts.*field;
    if (stats_.recent.size() == kRecent) stats_.recent.pop_front();
    stats_.recent.push_back(round);
  }

  void on_regroup() override {
    journal_.start_over();
    waits_.start_over();
  }

 private:
  const EngineContext& context_;
  const bool is_strict_;
  Stats stats_;
  Journal journal_;
  Waits waits_;
  Replans replans_;
  PlanCauses roster_causes_;  // Of the plan that the last roster calls for.
  bool is_empty_ = false;     // This rank has neither a backward nor a gradient in the round.
};

}  // namespace bucketred
