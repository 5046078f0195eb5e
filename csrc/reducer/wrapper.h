#pragma once

#include "autograd/backward_end_hook.h"
#include "autograd/output_hooks.h"
#include "reducer/forwards.h"
#include "reducer/reducer.h"

namespace bucketred {

// One wrapped module, as its group sees it.
struct Wrapper {
  // What the running backward means for it. A backward stays local if it runs inside `no_sync()`,
  // or if every forward that it passes through did.
  enum class Part {
    untouched,
    undecided,  // Local forwards exist, and the outermost graph is not known yet.
    local,      // Unless a synced forward turns up in an inner backward.
    synced,     // Final: buckets may have left.
  };

  // Updates `part` at an event of backward: an arrival, or an output hook with its `forward`.
  void decide(const autograd::BackwardEndHook& watch,
              std::optional<autograd::OutputHooks::Forward> forward);

  // Settles the question when backward is over.
  void decide_finally(const autograd::BackwardEndHook& watch);

  std::unique_ptr<Reducer> reducer;
  std::shared_ptr<autograd::OutputHooks> output_hooks;
  Forwards forwards;
  Section::Rider rider = {}, merged_rider = {};

  // Makes it part of a round that no backward has started.
  void enlist() {
    part = Part::synced;
    in_round = true;
  }

  Part part = Part::untouched;
  bool in_round = false;     // It is synced, or its policy reduces always.
  bool has_entered = false;  // So has the running backward, and not only another rank's.
  bool is_watched = false;   // Some backward has, since the group's last wrapper came.
  bool surveyed = false;
  uint64_t last_event = 0;
};

}  // namespace bucketred
