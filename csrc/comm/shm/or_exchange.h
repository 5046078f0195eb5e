#pragma once

#include <algorithm>

#include "comm/shm/peers.h"
#include "core/control_channel.h"

namespace bucketred::shm {

// The control channel in shared memory. Each rank has two frames, and writes its words to them
// alternately: it can be one exchange ahead of a rank that is still reading, and never two.
//
// One thread at a time may use it.
class OrExchange {
 public:
  OrExchange(Segment& segment, Peers& peers)
      : peers_(peers),
        rank_(segment.rank()),
        size_(segment.size()),
        shared_(*reinterpret_cast<Shared*>(segment.control(
            Segment::Control::or_exchange, sizeof(Shared) + 2 * size_ * sizeof(Frame)))) {}

  // See ControlChannel::raw_or. It calls `meanwhile` for as long as it waits.
  void raw_or(std::span<uint64_t> words, const std::function<Peers::Progress()>& meanwhile) {
    while (!words.empty()) {
      const std::span<uint64_t> part = words.first(std::min(words.size(), Frame::kWords));
      words = words.subspan(part.size());

      const uint64_t all = ++exchanges_ * size_;
      std::ranges::copy(part, frame_of(rank_).words);
      frame_of(rank_).exchange.store(exchanges_, std::memory_order_relaxed);
      if (++shared_.frames_written == all) peers_.wake_all();
      peers_.await(
          [&] { return shared_.frames_written >= all ? Peers::Progress::done : meanwhile(); },
          [&](int rank) { return frame_of(rank).exchange != exchanges_; });

      for (int rank = 0; rank < size_; ++rank) {
        const uint64_t* theirs = frame_of(rank).words;
        for (uint64_t& word : part) word |= *theirs++;
      }
    }
  }

 private:
  struct alignas(64) Frame {
    static constexpr size_t kWords = ControlChannel::kFrameWords;  // For 18,000 parameters.

    std::atomic<uint64_t> exchange;
    uint64_t words[kWords];
  };

  // The frames follow it.
  struct alignas(64) Shared {
    std::atomic<uint64_t> frames_written;
  };

  Frame& frame_of(int rank) const {
    return reinterpret_cast<Frame*>(&shared_ + 1)[2 * rank + exchanges_ % 2];
  }

  Peers& peers_;
  const int rank_, size_;
  Shared& shared_;
  uint64_t exchanges_ = 0;
};

}  // namespace bucketred::shm
