#pragma once

#include <array>
#include <deque>

#include "comm/shm/collective.h"
#include "comm/shm/heap.h"
#include "comm/shm/peers.h"

namespace bucketred::shm {

// The collectives in flight. Any thread may use it, and several may wait at once.
//
// [Note: whoever waits, works]
// 1. To launch, a rank posts its call in the next slot of a ring, and goes on with backward.
// 2. Once all ranks have posted, the collective's chunks are free to claim, by any thread of any
//    rank that has nothing better to do. A chunk is done for all ranks at once. Each rank has a
//    range of chunks that it takes first, so that it streams through memory that it had the last
//    time.
// 3. It is complete when all chunks are done.
//
// So a rank that ends its backward early sums for those that are behind, and the work evens the
// ranks out. A waiter needs nothing of another rank but its launch.
//
// Launching never blocks. Beyond the ring's length, calls are posted as earlier ones complete, by a
// thread of this rank that is in the queue then.
class Queue {
 public:
  using Sequence = uint64_t;
  using Memory = std::array<std::shared_ptr<Block>, 3>;

  Queue(Segment& segment, Peers& peers);

  // It keeps `memory` until the collective is complete.
  Sequence launch(const Call& call, Memory memory);
  bool is_posted(Sequence number);

  // Returns when this collective and all earlier ones are complete.
  void wait(Sequence number);

  // Does one chunk, if there is one to claim.
  Peers::Progress work() { return step(kNever); }

  bool is_empty();

 private:
  static constexpr size_t kSlots = 256;
  static constexpr Sequence kNever = ~Sequence{0};

  // Counters only grow, over all the collectives that have had the slot.
  struct alignas(64) Slot {
    std::atomic<uint64_t> posted, done;
  };

  struct alignas(64) Counter {
    std::atomic<uint64_t> value;
  };

  struct Launched {
    Call call;
    Memory memory;
    uint64_t chunks;
    uint64_t all_done;  // As its slot counts them.
  };

  Slot& slot_of(Sequence number) const { return slots_[number % kSlots]; }
  std::span<Call> calls_of(Sequence number) const {
    return {calls_ + number % kSlots * size_, size_};
  }
  uint64_t posts_up_to(Sequence number) const { return (number / kSlots + 1) * size_; }

  Counter& cursor_of(Sequence number, size_t rank) const {
    return cursors_[number % kSlots * size_ + rank];
  }

  Peers::Progress step(Sequence awaited);
  std::optional<uint64_t> claim(Sequence number, uint64_t chunks);
  void retire_and_post();

  Segment& segment_;
  Peers& peers_;
  const size_t size_;

  // In the segment.
  Slot* slots_;
  Counter* posts_;    // By rank, to tell who is late.
  Counter* cursors_;  // The next chunk of a rank's range, plus kMaxChunks for each earlier call.
  Call* calls_;

  std::mutex mutex_;
  std::deque<Launched> launched_;                      // From `completed_` on.
  Sequence completed_ = 0, claimed_ = 0, posted_ = 0;  // Each is the first that is not yet.
  std::array<uint64_t, kSlots> chunks_ = {};
};

}  // namespace bucketred::shm
