#include "reducer/participation.h"

namespace bucketred {

using autograd::BackwardEndHook;
using autograd::OutputHooks;

void Participation::decide(OutputHooks& outputs, const BackwardEndHook& backward,
                           std::optional<OutputHooks::Forward> forward) {
  using Forward = OutputHooks::Forward;
  if (sync == Sync::synced) return;
  if (outputs.round_is_due.exchange(false)) {
    sync = Sync::synced;
  } else if (outputs.no_sync) {
    sync = Sync::local;
  } else if (forward == Forward::synced || !outputs.any_local()) {
    sync = sync == Sync::local && !forward ? Sync::local : Sync::synced;
  } else if (sync != Sync::local) {
    // The first output hook to run may be local and a later one synced, so look at them all.
    const std::optional<autograd::Task> task = backward.outermost();
    const std::optional<Forward> found = task ? outputs.find(*task) : std::nullopt;
    if (found == Forward::synced) {
      sync = Sync::synced;
    } else if (found || forward) {
      sync = Sync::local;
    } else {
      sync = task ? Sync::synced : Sync::undecided;
    }
  }
}

void Participation::decide_finally(OutputHooks& outputs, const BackwardEndHook& backward) {
  if (sync == Sync::undecided) decide(outputs, backward, std::nullopt);
  if (sync == Sync::undecided) sync = Sync::synced;
  in_round |= sync == Sync::synced;
}

}  // namespace bucketred
