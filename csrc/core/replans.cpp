#include "core/replans.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace bucketred {

void add_cause(PlanCauses& causes, PlanCause::Kind kind, const std::string& name) {
  auto cause = std::ranges::find(causes, kind, &PlanCause::kind);
  if (cause == causes.end()) cause = causes.insert(cause, PlanCause{kind});
  if (cause->names.size() < PlanCause::kMostNames) cause->names.push_back(name);
  ++cause->count;
}

PlanCauses compare_rosters(std::span<const Agreed> before, std::span<const Agreed> after) {
  std::unordered_map<std::string_view, const Agreed*> left;
  for (const Agreed& old : before) left[old.name] = &old;
  PlanCauses causes;
  for (const Agreed& now : after) {
    const auto found = left.extract(now.name);
    const Agreed* old = found ? found.mapped() : nullptr;
    if (!old) {
      add_cause(causes, PlanCause::Kind::added, now.name);
    } else if (now.route != old->route && now.dtype == old->dtype) {
      add_cause(causes, PlanCause::Kind::route, now.name);
    } else if (now.fresh || !now.fits(*old) || now.order != old->order ||
               now.unbucketed != old->unbucketed) {
      add_cause(causes, PlanCause::Kind::changed, now.name);
    }
  }
  for (const Agreed& old : before) {
    if (left.contains(old.name)) add_cause(causes, PlanCause::Kind::removed, old.name);
  }
  // A roster does not show all that one rank may change, such as its strides.
  if (causes.empty()) causes.push_back({PlanCause::Kind::changed});
  return causes;
}

void Replans::add(PlanCauses causes) {
  if (recent_.size() == kRecent) recent_.pop_front();
  recent_.push_back({++count_, round_, std::move(causes)});
}

}  // namespace bucketred
