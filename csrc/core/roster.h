#pragma once

#include <string>
#include <vector>

#include "core/control_channel.h"
#include "core/descriptor.h"

namespace bucketred {

// A tensor that all ranks hold. The element order is that of `source`, and each flag is set if any
// rank set it, except `lazy`, which needs all of them.
struct RosterEntry : Descriptor {
  int source = 0;  // The lowest rank that has a value for it.
};

// The tensors of a module as all ranks know them, by qualified name, in rank 0's order.
struct Roster {
  std::vector<RosterEntry> parameters;
  std::vector<RosterEntry> buffers;
  std::vector<std::string> uneven;  // Buffers that differ between ranks: caches, to be left alone.
};

// Builds the roster from all ranks' encoded descriptors. Where parameters differ it throws, with
// the same message on every rank.
Roster make_roster(const std::vector<Answer>& answers);

}  // namespace bucketred
