#pragma once

#include <algorithm>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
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
inline void add_cause(PlanCauses& causes, PlanCause::Kind kind, const std::string& name) {
  auto cause = std::ranges::find(causes, kind, &PlanCause::kind);
  if (cause == causes.end()) cause = causes.insert(cause, PlanCause{kind});
  if (cause->names.size() < PlanCause::kMostNames) cause->names.push_back(name);
  ++cause->count;
}

// What calls for a new plan when one roster follows another.
inline PlanCauses compare_rosters(std::span<const RosterEntry> before,
                                  std::span<const RosterEntry> after) {
  std::unordered_map<std::string_view, const RosterEntry*> left;
  for (const RosterEntry& old : before) left[old.name] = &old;
  PlanCauses causes;
  for (const RosterEntry& now : after) {
    const auto found = left.extract(now.name);
    const RosterEntry* old = found ? found.mapped() : nullptr;
    if (!old) {
      add_cause(causes, PlanCause::Kind::added, now.name);
    } else if (now.route != old->route && now.dtype == old->dtype) {
      add_cause(causes, PlanCause::Kind::route, now.name);
    } else if (now.fresh || !now.fits(*old) || now.order != old->order ||
               now.unbucketed != old->unbucketed) {
      add_cause(causes, PlanCause::Kind::changed, now.name);
    }
  }
  for (const RosterEntry& old : before) {
    if (left.contains(old.name)) add_cause(causes, PlanCause::Kind::removed, old.name);
  }
  // A roster does not show all that one rank may change, such as its strides.
  if (causes.empty()) causes.push_back({PlanCause::Kind::changed});
  return causes;
}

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

  void add(PlanCauses causes) {
    if (recent_.size() == kRecent) recent_.pop_front();
    recent_.push_back({++count_, round_, std::move(causes)});
  }

  const std::deque<Replan>& recent() const { return recent_; }

 private:
  int64_t round_ = 0, count_ = 0;
  std::deque<Replan> recent_;
};

}  // namespace bucketred
