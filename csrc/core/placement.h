#pragma once

#include <optional>

#include "core/roster.h"

namespace bucketred {

// The ranks of a group that have something in common, in ascending order.
using Axis = std::vector<int>;

// Stands for all ranks of the group, whichever they are at the moment.
inline const Axis kAllRanks;

// Where the mean of a parameter's gradient goes. An axis along which an inner FSDP wrapper or a
// DTensor has cut the parameter is not ours, and does not appear here.
struct Placement {
  std::optional<Axis> sharded_over;     // Each of these ranks keeps a slice of it.
  std::optional<Axis> replicated_over;  // Each of these keeps all of it.
  std::optional<int> divisor;           // Without one, the number of ranks that are in the round.

  static Placement replicated() { return {std::nullopt, kAllRanks, std::nullopt}; }  // DDP.
  static Placement sharded() { return {kAllRanks, std::nullopt, std::nullopt}; }     // ZeRO.

  // The ranks whose gradients are summed. No engine takes a placement that has both axes.
  const Axis& reduced_over() const { return sharded_over ? *sharded_over : *replicated_over; }
};

// The slices of an inner wrapper's parameters that the same ranks hold.
struct ReplicaSet {
  Placement placement;
  std::vector<RosterEntry> slices;

  // The rank's number within the set, if it is in it.
  std::optional<int> position_of(int rank) const;
};

// Takes all ranks' encoded descriptors of their slices, in which equal names mean the same slice.
// Leaves out those that only one rank holds. All ranks get the same sets in one order, or throw the
// same Error if the replicas of a slice differ.
std::vector<ReplicaSet> find_replica_sets(const std::vector<Answer>& answers);

}  // namespace bucketred
