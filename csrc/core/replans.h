#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "core/roster.h"

namespace bucketred {

// One reason for a new plan.
struct PlanCause {
  static constexpr size_t kMostNames = 256;

  enum class Kind {
    order,     // The order of arrivals has been observed for the first time.
    disorder,  // Arrivals have stayed far from plan order.
    idle,      // These parameters leave the plan,
    used,      // these enter it,
    late,      // and these move to its end.
    added,
    removed,
    changed,
    route,
    regroup,
    checkpoint,
  };

  Kind kind;
  std::vector<std::string> names = {};  // The first of the parameters behind it.
  int64_t count = 0;                    // How many there are.
};

using PlanCauses = std::vector<PlanCause>;

// Adds a parameter to the cause of this kind, which is made if need be.
void add_cause(PlanCauses& causes, PlanCause::Kind kind, const std::string& name);

// What calls for a new plan when one roster follows another.
PlanCauses compare_rosters(std::span<const Agreed> before, std::span<const Agreed> after);

struct Replan {
  int64_t number;  // From 1.
  int64_t round;   // The last one before the new plan.
  PlanCauses causes;
};

// The last re-plans of one wrapper. It is used under the group's lock.
class Replans {
 public:
  static constexpr size_t kRecent = 32;

  // The round that is ending, or else the last one.
  void set_round(int64_t round) { round_ = round; }

  void add(PlanCauses causes);
  const std::deque<Replan>& recent() const { return recent_; }

 private:
  int64_t round_ = 0, count_ = 0;
  std::deque<Replan> recent_;
};

}  // namespace bucketred
