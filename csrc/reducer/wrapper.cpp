#include "reducer/wrapper.h"

namespace bucketred {

using Forward = autograd::Sinks::Forward;

void Wrapper::decide(const autograd::Watch& watch, std::optional<Forward> forward) {
  if (part == Part::synced) return;
  if (sinks->round_is_due.exchange(false)) {
    part = Part::synced;
  } else if (sinks->no_sync) {
    part = Part::local;
  } else if (forward == Forward::synced || !sinks->any_local()) {
    part = part == Part::local && !forward ? Part::local : Part::synced;
  } else if (part != Part::local) {
    // The first sink to run may be local and a later one synced, so look at them all.
    const std::optional<autograd::Task> task = watch.outermost();
    const std::optional<Forward> found = task ? sinks->find(*task) : std::nullopt;
    if (found == Forward::synced) {
      part = Part::synced;
    } else if (found || forward) {
      part = Part::local;
    } else {
      part = task ? Part::synced : Part::undecided;
    }
  }
}

void Wrapper::decide_finally(const autograd::Watch& watch) {
  if (part == Part::undecided) decide(watch, std::nullopt);
  if (part == Part::undecided) part = Part::synced;
  in_round |= part == Part::synced;
}

}  // namespace bucketred
