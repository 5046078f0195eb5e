#include "comm/shm/or_exchange.h"

#include <algorithm>

#include "core/control_channel.h"

namespace bucketred::shm {

struct alignas(64) OrExchange::Frame {
  static constexpr size_t kWords = ControlChannel::kFrameWords;  // A ledger of 18,000 parameters.

  std::atomic<uint64_t> exchange;
  uint64_t words[kWords];
};

// The frames follow it.
struct alignas(64) OrExchange::Shared {
  std::atomic<uint64_t> frames_written;
};

OrExchange::OrExchange(Segment& segment, Peers& peers)
    : peers_(peers),
      rank_(segment.rank()),
      size_(segment.size()),
      shared_(*reinterpret_cast<Shared*>(segment.control(
          Segment::Control::or_exchange, sizeof(Shared) + 2 * size_ * sizeof(Frame)))) {}

OrExchange::Frame& OrExchange::frame_of(int rank) const {
  return reinterpret_cast<Frame*>(&shared_ + 1)[2 * rank + exchanges_ % 2];
}

void OrExchange::raw_or(std::span<uint64_t> words,
                        const std::function<Peers::Progress()>& meanwhile) {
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

}  // namespace bucketred::shm
