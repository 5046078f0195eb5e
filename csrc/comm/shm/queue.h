#pragma once

#include <array>
#include <bitset>
#include <deque>
#include <span>

#include "comm/shm/heap.h"
#include "comm/shm/peers.h"
#include "kernels/job.h"

namespace bucketred::shm {

// One rank's call of a collective, as it shows it to the others.
struct alignas(64) Call {
  static constexpr size_t kMaxChunks = 512;
  static constexpr uint64_t kChunkUnit = 64 << 10;

  enum class Kind : uint8_t { all_reduce, reduce_scatter, all_gather, broadcast, all_to_all };

  // An all-to-all's `input` is a table of these: what the rank sends to each rank, and then where
  // it receives from each. Its `bytes` are one kChunkUnit for each pair of ranks.
  struct Part {
    Address address;
    uint64_t bytes;
  };

  // The same on all ranks.
  Kind kind;
  kernels::Type type;  // Of a reduction.
  int32_t source;      // Of a broadcast.
  uint64_t bytes;      // Of the larger tensor.

  Address input, output;
  double scale = 1;
  std::bitset<kMaxChunks> zero_chunks = {};  // Those of its input that count as zeros.

  // Its units of work: small enough that the ranks share it evenly, and large enough to be worth
  // claiming.
  uint64_t chunk_bytes() const {
    constexpr uint64_t kStep = kChunkUnit * kMaxChunks;
    return kChunkUnit * std::max<uint64_t>(1, (bytes + kStep - 1) / kStep);
  }
  uint64_t chunks() const { return (bytes + chunk_bytes() - 1) / chunk_bytes(); }
};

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

  bool is_posted(Sequence number) {
    const std::lock_guard lock(mutex_);
    return number < posted_;
  }

  // Returns when this collective and all earlier ones are complete.
  void wait(Sequence number) {
    peers_.await([this, number] { return step(number); },
                 [this, number](int rank) { return posts_[rank].value <= number; });
  }

  // Does one chunk, if there is one to claim.
  Peers::Progress work() { return step(kNever); }

  bool is_empty() {
    const std::lock_guard lock(mutex_);
    retire_and_post();
    return launched_.empty();
  }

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
