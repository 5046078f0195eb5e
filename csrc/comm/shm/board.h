#pragma once

#include <span>

#include "comm/shm/peers.h"

namespace bucketred::shm {

// Where ranks show each other a few words, for the channel. Each rank has two sheets and writes on
// them in turn: it can be one exchange ahead of a rank that is still reading, and never two.
//
// One thread at a time may use it.
class Board {
 public:
  Board(Segment& segment, Peers& peers);

  // See ControlChannel::merge. It calls `meanwhile` for as long as it waits.
  void raw_or(std::span<uint64_t> words, const std::function<Peers::Progress()>& meanwhile);

 private:
  struct Sheet;
  struct Shared;

  Sheet& sheet_of(int rank) const;

  Peers& peers_;
  const int rank_, size_;
  Shared& shared_;
  uint64_t exchanges_ = 0;
};

}  // namespace bucketred::shm
