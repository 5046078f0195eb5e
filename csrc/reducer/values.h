#pragma once

#include <deque>
#include <span>

#include "core/roster.h"
#include "reducer/slot.h"
#include "transport/transport.h"

namespace bucketred {

// Gives tensors the value that they have on their source rank, without a version bump: a retained
// graph may have saved them. Collective. It starts at construction and lands in `finish`.
class ValueSync {
 public:
  struct Item {
    Slot* slot;
    const Agreed* agreed;
    int source;
    bool compare = false;  // Find out whether this rank's value differed. It syncs the device.
  };

  ValueSync(std::vector<Item> items, Transport& transport);

  // Returns the numbers of the compared items that differed on this rank.
  std::vector<size_t> finish();

 private:
  struct Chunk {
    std::vector<size_t> items;
    int64_t numel = 0;
    at::Tensor memory;
    std::unique_ptr<Flight> flight;
  };

  bool is_source(const Item& item) const { return item.source == transport_.rank(); }
  std::vector<at::Tensor> places(const Chunk& chunk) const;
  void launch(Chunk chunk);
  void land_oldest();
  void sync_sparse(size_t number);

  std::vector<Item> items_;
  Transport& transport_;
  std::deque<Chunk> in_flight_;
  std::vector<size_t> differed_;
};

}  // namespace bucketred
