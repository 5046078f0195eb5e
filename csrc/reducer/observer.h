#pragma once

#include <memory>

#include "core/ledger.h"
#include "core/replans.h"

namespace bucketred {

// What happened to one wrapper on this rank, in one round or summed over all.
struct Counts {
  int64_t arrivals = 0;
  int64_t repeated_arrivals = 0;
  int64_t late_gradients = 0;
  int64_t missing_gradients = 0;
  int64_t unused_gradients = 0;
  int64_t early_launches = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_resent = 0;
};

struct RoundRecord {
  Counts counts;
  bool aborted = false;
  double backward_seconds = 0;  // From the round's first event to backward's last node.
  double check_seconds = 0;     // The part of that spent looking for changes to the module.
  double exposed_seconds = 0;   // From there until the gradients were back.
};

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

  // A forward with gradients begins. `expects_round` is whether a round should follow it.
  virtual void on_forward(bool /*expects_round*/) {}

  // Backward has come to an output of some forward, which is autograd's current node.
  virtual void on_output() {}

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
