#pragma once

#include <memory>

#include "core/ledger.h"
#include "core/replans.h"
#include "reducer/stats.h"

namespace bucketred {

// A subscriber to one reducer's rounds, called under the group's lock. There is no event for a
// single gradient. All ranks subscribe the same observers in one order, so an event that is marked
// collective may use the control channel.
class RoundObserver {
 public:
  virtual ~RoundObserver() = default;

  // The reducer is about to replace its roster with `next`.
  virtual void on_roster(const Roster& /*next*/) {}

  // There is a new plan. Without `causes`, the last roster called for it.
  virtual void on_replan(const PlanCauses& /*causes*/) {}

  // May add to this rank's part of the ledger. It can come twice in a round.
  virtual void before_ledger(Section, bool /*has_backward*/) {}

  // Collective, unless the ledger shows a failure. An Error thrown on all ranks voids the round.
  virtual void after_ledger(const Section&, bool /*is_final*/, double /*seconds_waited*/) {}

  // Collective. Every mean is in its place.
  virtual void on_reduced() {}

  // The round has completed or been voided, and will not run again.
  virtual void on_round_end(const RoundRecord&) {}

  // The ranks have changed, and the new ones may not have seen the same rounds.
  virtual void on_regroup() {}
};

using Observers = std::vector<std::unique_ptr<RoundObserver>>;

}  // namespace bucketred
