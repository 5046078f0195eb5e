#pragma once

#include "core/roster.h"
#include "reducer/buffer_pool.h"
#include "reducer/memory_check.h"
#include "reducer/slot.h"

namespace bucketred {

// Gives tensors the value that they have on their source rank, without a version bump: a retained
// graph may have saved them. It is used under the group's lock.
class ValueSync {
 public:
  struct Item {
    Slot* slot;
    const RosterEntry* agreed;
    int source;
    bool compare = false;  // Find out whether this rank's value differed. It syncs the device.
  };

  // Allocates what dense tensors need, and tells nobody: all ranks must have one before `launch`.
  ValueSync(std::vector<Item> items, Transport& transport, MemoryCheck& memory);

  // Sparse tensors, like comparing, need memory later on.
  bool has_sparse() const { return !sparse_.empty(); }

  // Collective.
  void launch();

  // Returns the numbers of the compared items that differed on this rank.
  std::vector<size_t> finish();

 private:
  // The items of one broadcast. A large one has a block of the pool, and a small one its own
  // buffer.
  struct Chunk {
    std::vector<size_t> items;
    int64_t numel = 0;
    std::optional<size_t> block;
    at::Tensor buffer;
  };

  void add(Chunk chunk);
  Work broadcast(const Chunk& chunk);
  void sync_sparse(size_t number);

  std::vector<Item> items_;
  Transport& transport_;
  MemoryCheck& memory_;
  std::vector<size_t> sparse_, differed_;
  std::vector<Chunk> chunks_;
  BufferPool pool_;
  Work older_, newer_;  // Each has one large chunk at most.
};

}  // namespace bucketred
