#include "liveness/tripwire.h"

#include "core/error.h"

namespace bucketred {

Tripwire::Hook::Hook(Tripwire& tripwire, std::function<void()> action) : tripwire_(tripwire) {
  const std::lock_guard lock(tripwire.mutex_);
  place_ = tripwire.actions_.insert(tripwire.actions_.end(), std::move(action));
  came_too_late_ = tripwire.is_tripped_;
}

Tripwire::Hook::~Hook() {
  const std::lock_guard lock(tripwire_.mutex_);
  tripwire_.actions_.erase(place_);
}

void Tripwire::trip(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (is_tripped_) return;
  reason_ = reason;
  is_tripped_ = true;
  for (const auto& action : actions_) action();
}

std::string Tripwire::advice() {
  return " Ranks that have drifted a step apart end this way too. A rank that runs no backward in "
         "a "
         "step must call model.reduce() or model.abort_step(), and one with fewer batches needs "
         "model.join().";
}

void Tripwire::interrupt() {
  is_interrupted_ = true;
  give_up();
}

void Tripwire::check_not_interrupted() const {
  if (!is_interrupted_) return;
  throw Error(Error::Kind::peer_lost,
              "Ctrl-C has ended this rank's wait for the others, so it has left its group.");
}

void Tripwire::check() const {
  check_not_interrupted();
  if (is_tripped_) throw Error(Error::Kind::peer_lost, reason_);
}

}  // namespace bucketred
