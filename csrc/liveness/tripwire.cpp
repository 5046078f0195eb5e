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

void Tripwire::check() const {
  if (is_tripped_) throw Error(Error::Kind::peer_lost, reason_);
}

}  // namespace bucketred
