#pragma once

#include <deque>
#include <span>

#include "core/roster.h"
#include "reducer/memory_check.h"
#include "reducer/scratch.h"
#include "reducer/slot.h"

namespace bucketred {

// Gives tensors the value that they have on their source rank, without a version bump: a retained
// graph may have saved them.
class ValueSync {
 public:
  struct Item {
    Slot* slot;
    const Agreed* agreed;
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
  struct Chunk {
    std::vector<size_t> items;
    int64_t numel = 0;
    bool is_large = false;
    Scratch::Number block = 0;
    at::Tensor memory;
    std::unique_ptr<Work> flight;
  };

  bool is_source(const Item& item) const { return item.source == transport_.rank(); }
  std::vector<at::Tensor> places(const Chunk& chunk) const;
  void add(Chunk chunk);
  void launch_one(Chunk chunk);
  void land_oldest();
  void sync_sparse(size_t number);

  std::vector<Item> items_;
  Transport& transport_;
  MemoryCheck& memory_;
  std::vector<size_t> sparse_;
  std::vector<Chunk> waiting_;
  Scratch large_{2}, small_{SIZE_MAX};
  std::deque<Chunk> in_flight_;
  std::vector<size_t> differed_;
};

}  // namespace bucketred
