#include "comm/shm/board.h"

#include <algorithm>

#include "core/control_channel.h"

namespace bucketred::shm {

struct alignas(64) Board::Sheet {
  static constexpr size_t kWords = ControlChannel::kFrameWords;  // A ledger of 18,000 parameters.

  std::atomic<uint64_t> exchange;
  uint64_t words[kWords];
};

// The sheets follow it.
struct alignas(64) Board::Shared {
  std::atomic<uint64_t> sheets_written;
};

Board::Board(Segment& segment, Peers& peers)
    : peers_(peers),
      rank_(segment.rank()),
      size_(segment.size()),
      shared_(*reinterpret_cast<Shared*>(
          segment.control(Segment::Control::board, sizeof(Shared) + 2 * size_ * sizeof(Sheet)))) {}

Board::Sheet& Board::sheet_of(int rank) const {
  return reinterpret_cast<Sheet*>(&shared_ + 1)[2 * rank + exchanges_ % 2];
}

void Board::raw_or(std::span<uint64_t> words, const std::function<Peers::Progress()>& meanwhile) {
  while (!words.empty()) {
    const std::span<uint64_t> part = words.first(std::min(words.size(), Sheet::kWords));
    words = words.subspan(part.size());

    const uint64_t all = ++exchanges_ * size_;
    std::ranges::copy(part, sheet_of(rank_).words);
    sheet_of(rank_).exchange.store(exchanges_, std::memory_order_relaxed);
    if (++shared_.sheets_written == all) peers_.ring();
    peers_.await(
        [&] { return shared_.sheets_written >= all ? Peers::Progress::done : meanwhile(); },
        [&](int rank) { return sheet_of(rank).exchange != exchanges_; });

    for (int rank = 0; rank < size_; ++rank) {
      const uint64_t* theirs = sheet_of(rank).words;
      for (uint64_t& word : part) word |= *theirs++;
    }
  }
}

}  // namespace bucketred::shm
