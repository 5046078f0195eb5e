#pragma once

#include "autograd/backward_end_hook.h"
#include "autograd/output_hooks.h"

namespace bucketred {

// What the running backward means for one wrapper. It stays local if it runs inside `no_sync()`, or
// if every forward that it passes through did. Used under the group's lock.
struct Participation {
  enum class Sync {
    untouched,
    undecided,  // Local forwards exist, and the outermost graph is not known yet.
    local,      // Unless a synced forward turns up in an inner backward.
    synced,     // Final: buckets may have left.
  };

  // Updates `sync` at an event of backward: an arrival, or an output hook with its `forward`.
  void decide(autograd::OutputHooks& outputs, const autograd::BackwardEndHook& backward,
              std::optional<autograd::OutputHooks::Forward> forward);

  // Leaves nothing undecided when backward is over.
  void decide_finally(autograd::OutputHooks& outputs, const autograd::BackwardEndHook& backward);

  // Makes the wrapper part of a round that no backward has started.
  void enlist() {
    sync = Sync::synced;
    in_round = true;
  }

  Sync sync = Sync::untouched;
  bool in_round = false;      // It is synced, or its engine reduces always.
  bool has_backward = false;  // This rank's backward has put it there, and not another rank's.
};

}  // namespace bucketred
