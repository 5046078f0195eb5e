#include "reducer/wrapper.h"

namespace bucketred {

using Forward = autograd::OutputHooks::Forward;

void Wrapper::decide(const autograd::BackwardEndHook& watch, std::optional<Forward> forward) {
  if (part == Part::synced) return;
  if (output_hooks->round_is_due.exchange(false)) {
    part = Part::synced;
  } else if (output_hooks->no_sync) {
    part = Part::local;
  } else if (forward == Forward::synced || !output_hooks->any_local()) {
    part = part == Part::local && !forward ? Part::local : Part::synced;
  } else if (part != Part::local) {
    // The first output hook to run may be local and a later one synced, so look at them all.
    const std::optional<autograd::Task> task = watch.outermost();
    const std::optional<Forward> found = task ? output_hooks->find(*task) : std::nullopt;
    if (found == Forward::synced) {
      part = Part::synced;
    } else if (found || forward) {
      part = Part::local;
    } else {
      part = task ? Part::synced : Part::undecided;
    }
  }
}

void Wrapper::decide_finally(const autograd::BackwardEndHook& watch) {
  if (part == Part::undecided) decide(watch, std::nullopt);
  if (part == Part::undecided) part = Part::synced;
  in_round |= part == Part::synced;
}

}  // namespace bucketred
