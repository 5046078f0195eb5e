#include "core/placement.h"

#include <algorithm>
#include <map>

namespace bucketred {

std::optional<int> ReplicaSet::position_of(int rank) const {
  const Axis& axis = placement.reduced_over();
  if (axis == kAllRanks) return rank;
  const auto found = std::ranges::find(axis, rank);
  return found == axis.end() ? std::nullopt : std::optional<int>(found - axis.begin());
}

std::vector<ReplicaSet> find_replica_sets(const std::vector<Answer>& answers) {
  std::map<std::string, std::vector<Answer>> by_name;
  size_t size = 0;
  for (const Answer& answer : answers) {
    size += answer.ranks.size();
    for (const Descriptor& slice : decode(answer.text, name_ranks(answer.ranks))) {
      by_name[slice.name].push_back({encode({&slice, 1}), answer.ranks});
    }
  }
  std::map<Axis, std::vector<RosterEntry>> by_axis;
  for (const auto& [name, described] : by_name) {
    Axis holders;
    for (const Answer& each : described) {
      holders.insert(holders.end(), each.ranks.begin(), each.ranks.end());
    }
    std::ranges::sort(holders);
    if (holders.size() < 2) continue;
    const Axis& axis = holders.size() == size ? kAllRanks : holders;
    by_axis[axis].push_back(make_roster(described).parameters.at(0));
  }
  std::vector<ReplicaSet> sets;
  for (auto& [axis, slices] : by_axis) {
    const auto divisor = static_cast<int>(axis == kAllRanks ? size : axis.size());
    sets.push_back({{std::nullopt, axis, divisor}, std::move(slices)});
  }
  return sets;
}

}  // namespace bucketred
