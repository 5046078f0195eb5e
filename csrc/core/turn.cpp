#include "core/turn.h"

#include <algorithm>

namespace bucketred {

Turn::Turn(Stand stand, bool is_in_round, size_t depots, size_t units, Requests requests)
    : depots_(depots), words_(1 + (depots + units + 63) / 64), requests_(std::move(requests)) {
  words_[0] = uint64_t{1} << static_cast<int>(stand);
  if (!is_in_round) words_[0] |= kOutside | (stand < Stand::collective ? kOnItsWay : 0);
}

void Turn::exchange(Channel& channel) {
  const std::span<uint64_t> theirs = requests_.words();
  const size_t own = words_.size();
  words_.insert(words_.end(), theirs.begin(), theirs.end());
  channel.merge(words_);
  std::ranges::copy(std::span(words_).subspan(own), theirs.begin());
  words_.resize(own);
}

}  // namespace bucketred
