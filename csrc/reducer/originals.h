#pragma once

#include "comm/bucket_view.h"
#include "comm/streams.h"
#include "comm/transport.h"
#include "reducer/slot_table.h"

namespace bucketred {

// A rank's own gradients, from when a round takes them until it commits. A collective that fails
// leaves its bucket partly summed, and a frozen rank may write there when it wakes.
//
// On a CPU, the sum reads a second bucket and leaves it intact, which so keeps them. Holding on to
// autograd's memory instead would cost page faults in every step. On a device it costs nothing, so
// there a gradient that moves into its bucket leaves its old memory here. The rest are copied.
//
// It is used under the group's lock.
class Originals {
 public:
  // Copies a gradient that stays where it is.
  void copy(Slot& slot, const at::Tensor& gradient);

  // For a `taken` that was to move, and has moved already as another parameter's.
  void share(Slot& slot);

  // The slot's `taken` has been packed in `terms`, in its own type and order, for a sum into
  // `sums`.
  void find_in(Slot& slot, const at::Tensor& terms, const at::Tensor& sums, const Member& member);

  // The slot's `taken` has moved to its bucket view from there.
  void keep(Slot& slot, at::Tensor old);

  // Copies all that no bucket has taken. Call it before any wrapper hands a mean back,
  // since two may share a parameter.
  //
  // After an undo that is all of them, and fresh memory would be most of the recovery's time. So if
  // nothing can write there any more, the copies go where the sums were to land.
  void copy_leftovers(const SlotTable& slot_table, Streams& streams, const Transport& transport);

  // Makes each `.grad` what plain autograd would have left, out of reach of any collective.
  void restore(const SlotTable& slot_table, Streams& streams);

  void clear();

 private:
  struct Saved {
    Slot* slot;
    at::Tensor gradient;                // Undefined for one that came late, and is to be added.
    at::Tensor values;                  // Undefined for one that nothing has touched.
    std::optional<Member> member = {};  // If so, `values` is its whole bucket.
    at::Tensor sums = {};
  };

  void note_leftovers(const SlotTable& slot_table);

  std::vector<Saved> saved_;
  std::unordered_map<const Slot*, at::Tensor> abandoned_;
  bool has_leftovers_ = false;
};

}  // namespace bucketred
