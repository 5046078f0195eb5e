#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/archive.h"
#include "core/control_channel.h"
#include "core/ledger.h"
#include "core/plan.h"
#include "core/replans.h"

namespace bucketred {

// Keeps the plan of one wrapper fitted to how its gradients arrive. It decides from merged ledgers
// alone, so every rank makes the same plan in the same round. It is used under the group's lock.
//
// The plan must not flap, so each cause of a new plan gets harder to meet every time: a parameter
// that wakes must idle twice as long to leave again, one that was moved to the end stays there,
// and the pause between two plans doubles.
class Planner {
 public:
  // The first plan guesses that gradients arrive in reverse order of registration.
  Planner(std::vector<RosterEntry> parameters, Caps caps);

  const Plan& plan() const { return plan_; }

  // Learns from a completed round, and returns whether the plan changed. `arrivals` are this
  // rank's, by last arrival. Collective: it may use the channel.
  bool review(const Section& section, std::span<const Index> arrivals, ControlChannel& channel);

  // Why, if the last review changed the plan.
  const PlanCauses& causes() const { return causes_; }

  // If loading fails, discard the planner.
  void serialize(Archive& archive);

 private:
  // In a bucket that is launched during backward, in one that waits for its end, or in none.
  enum class Region { early, at_end, outside };

  struct Usage {
    Region region = Region::outside;
    uint16_t used = 0;        // One bit for each of the last 16 rounds.
    uint16_t late = 0;        // Likewise.
    uint32_t idle = 0;        // Rounds since a rank had a dense gradient.
    uint32_t idle_limit = 8;  // The idle rounds after which it leaves the plan.
  };

  void observe(const Section& section);
  Region wanted_region(Index index) const;
  bool adopt_order(std::span<const Index> arrivals, ControlChannel& channel);
  Plan build_plan() const;

  std::vector<RosterEntry> parameters_;
  Caps caps_;
  std::vector<Usage> usage_;
  std::vector<Index> order_;
  Plan plan_;
  PlanCauses causes_;

  bool order_observed_ = false;
  uint64_t disordered_rounds_ = 0;
  uint64_t disorder_limit_ = 8;
  uint64_t rounds_since_plan_ = 0;
  uint64_t pause_ = 1;
};

}  // namespace bucketred
