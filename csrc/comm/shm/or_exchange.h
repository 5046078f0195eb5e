#pragma once

#include <span>

#include "comm/shm/peers.h"

namespace bucketred::shm {

// The control channel in shared memory. Each rank has two frames, and writes its words to them
// alternately: it can be one exchange ahead of a rank that is still reading, and never two.
//
// One thread at a time may use it.
class OrExchange {
 public:
  OrExchange(Segment& segment, Peers& peers);

  // See ControlChannel::raw_or. It calls `meanwhile` for as long as it waits.
  void raw_or(std::span<uint64_t> words, const std::function<Peers::Progress()>& meanwhile);

 private:
  struct Frame;
  struct Shared;

  Frame& frame_of(int rank) const;

  Peers& peers_;
  const int rank_, size_;
  Shared& shared_;
  uint64_t exchanges_ = 0;
};

}  // namespace bucketred::shm
