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

  Stats stats(const Engine& engine, bool detail) const;

  void on_roster(const Roster& next) override;
  void on_replan(const PlanCauses& causes) override;
  void before_ledger(Section section, bool has_backward) override;
  void after_ledger(const Section& section, bool is_final, double seconds_waited) override;
  void on_round_end(const RoundRecord& round) override;
  void on_regroup() override;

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
