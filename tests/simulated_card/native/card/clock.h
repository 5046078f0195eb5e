// Streams, and vector clocks over them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace simulated_card {

constexpr int kMaxCards = 8;

// As in torch, a pool hands out its streams in turn.
enum class StreamPool { low_priority, high_priority, communicators };
constexpr int kStreamsPerPool = 32;
constexpr int kStreamsPerCard = 1 + 3 * kStreamsPerPool;

struct Stream {
  int card;
  int id;  // 0 is the default stream.

  int number() const { return card * kStreamsPerCard + id; }
  std::string name() const {
    return "stream " + std::to_string(id) + " of card " + std::to_string(card);
  }
  auto operator<=>(const Stream&) const = default;
};

// One launch's place on its stream.
struct Moment {
  Stream stream;
  uint32_t tick;
};

// For each stream, how many of its launches are known to have ended.
class Clock {
 public:
  bool has_seen(Moment moment) const {
    const size_t number = moment.stream.number();
    return number < ticks_.size() && moment.tick <= ticks_[number];
  }
  bool has_seen(const Clock& other) const;
  void join(const Clock& other);
  Moment advance(Stream stream);

 private:
  std::vector<uint32_t> ticks_;
};

// The bytes from `begin` up to `end`, on a card or in pinned memory.
struct Span {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  static Span at(const void* start, size_t size) {
    return {reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + size};
  }
  size_t size() const { return end - begin; }
  bool overlaps(Span other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
};

}  // namespace simulated_card
