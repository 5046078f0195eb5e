#pragma once

#include "reducer/inventory.h"
#include "reducer/lease.h"
#include "reducer/streams.h"

namespace bucketred {

// A rank's own gradients, from when a round takes them until it commits. A collective that fails
// leaves its bucket partly summed, and a frozen rank may write there when it wakes.
//
// A gradient that moves into its bucket leaves its old memory here, which costs no copy. Only one
// that the mean would overwrite is copied.
class Originals {
 public:
  // For a gradient that stays where it is.
  void copy(Slot& slot, const at::Tensor& gradient);

  // Moves the slot's `taken` to its lease.
  void move_in(Slot& slot, Lease& lease);

  // For all that no bucket has taken. Call it before any mean is handed back.
  void copy_leftovers(const Inventory& inventory, Streams& streams);

  // Makes each `.grad` what plain autograd would have left, out of reach of any collective.
  void restore(const Inventory& inventory, Streams& streams);

  void clear();

 private:
  struct Entry {
    Slot* slot;
    at::Tensor gradient;  // Undefined for one that came late, and is to be added.
    at::Tensor values;    // Undefined for one that nothing has touched.
  };

  void note_leftovers(const Inventory& inventory, Streams& streams, bool copies);

  std::vector<Entry> entries_;
  bool has_leftovers_ = false;
};

}  // namespace bucketred
