#include "core/requests.h"

#include <bit>

namespace bucketred {

Requests::Requests(size_t parameters, bool in_backward, bool is_careful)
    : parameters_(parameters), words_(word(kHeld, parameters + 63)) {
  words_[0] = (in_backward ? kInBackward | kRunning : 0) | (is_careful ? kCareful : 0);
  for (size_t number = 0; in_backward && number < parameters; number += 64) {
    words_[word(kAwaited, number)] = ~uint64_t{0};
  }
}

void Requests::offer(size_t number, bool overdue) {
  const uint64_t bit = uint64_t{1} << number % 64;
  words_[word(kHeld, number)] |= bit;
  words_[word(kAwaited, number)] &= ~bit;
  if (overdue) words_[word(kOverdue, number)] |= bit;
}

std::vector<size_t> Requests::due() const {
  std::vector<size_t> due;
  for (size_t base = 0; word(kHeld, base) < words_.size(); base += 64) {
    const auto row = [&](Row which) { return words_[word(which, base)]; };
    for (uint64_t bits = (row(kHeld) & ~row(kAwaited)) | row(kOverdue); bits; bits &= bits - 1) {
      const size_t number = base + std::countr_zero(bits);
      if (number < parameters_) due.push_back(number);
    }
  }
  return due;
}

}  // namespace bucketred
