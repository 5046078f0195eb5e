#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/negotiation.h"

// Collectives that are not the reducer's: the user's own, and those of other libraries.
//
// [Note: foreign collectives]
// Every call on one of torch's process groups goes through an operator of the dispatcher. A kernel
// on each of those runs just before the launch, on the caller's thread. A group can then first
// launch the collectives of ours that its other ranks have launched already. A library that calls
// NCCL itself, or a process group that is written in Python, is not seen.
namespace bucketred::foreign {

struct Collective {
  Rendezvous rendezvous;
  bool is_ordered;  // See Transport::is_ordered.

  // For a send or a receive, the name of its process group.
  std::optional<std::string> pairwise_on = std::nullopt;
};

using Listener = void (*)(const Collective&);

// For the life of the process, `listener` is called before each foreign collective. Until the
// first call, the dispatcher is left as it is.
void listen(Listener listener);

// For a collective that the dispatcher does not show as foreign.
void announce(const Collective& collective);

// The number of ordered foreign collectives that no listed process group's sequence number counts:
// those that were announced, and sends and receives.
uint64_t count_unnumbered();

// While one lives, what this thread launches is the reducer's own.
struct OwnLaunches {
  OwnLaunches() { ++depth; }
  ~OwnLaunches() { --depth; }
  static inline thread_local int depth = 0;
};

}  // namespace bucketred::foreign
