#include "card/clock.h"

namespace simulated_card {

bool Clock::has_seen(const Clock& other) const {
  for (size_t i = 0; i < other.ticks_.size(); ++i) {
    if (other.ticks_[i] > (i < ticks_.size() ? ticks_[i] : 0)) return false;
  }
  return true;
}

void Clock::join(const Clock& other) {
  if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
  std::transform(other.ticks_.begin(), other.ticks_.end(), ticks_.begin(), ticks_.begin(),
                 [](uint32_t a, uint32_t b) { return std::max(a, b); });
}

Moment Clock::advance(Stream stream) {
  const size_t number = stream.number();
  if (ticks_.size() <= number) ticks_.resize(number + 1);
  return {stream, ++ticks_[number]};
}

}  // namespace simulated_card
