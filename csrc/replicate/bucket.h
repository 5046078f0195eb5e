#pragma once

#include "reducer/engine.h"

namespace bucketred {

// One bucket of the plan: its memory, and its way through a round. It is used under the group's
// lock.
//
// [Note: bucket views]
// A mean is not copied back. The tensor that was in `.grad` is pointed at its member's part of the
// bucket's memory, a BucketView, which frees its old memory.
//
// Two cases take a copy instead. If something else shares the gradient's memory, such as a flat
// buffer of the user's, the mean is written there. And if a view is still in use when the bucket is
// packed again, the user has kept a gradient: the bucket leaves it that memory and takes fresh.
// That parameter then gets copies for a while (see ViewBackoff), or each kept gradient would pin a
// whole bucket.
class Bucket {
 public:
  Bucket(BucketPlan plan, int number, const EngineContext& context);

  bool has_memory() const { return memory_.defined(); }
  bool is_open() const { return state_ == State::empty || state_ == State::filling; }
  c10::Device device() const { return device_; }
  int64_t bytes() const { return plan_.numel * static_cast<int64_t>(c10::elementSize(type_)); }

  // Between rounds: moves a member's gradient to its bucket view, if it may, and leaves it in
  // `.grad`. Local backwards then accumulate in the bucket, and need no memory beside it.
  void accumulate_in_view(size_t member);

  // Members arrive in their order, mostly, so this fetches the next ones. See [Note: prefetching].
  void prefetch_after(size_t arrived) const;

  // Takes a member's gradient ahead of the others, once enough are waiting to be worth a pass. It
  // is then still in the cache, and the next gradient can have its memory.
  void offer(size_t member);

  // Takes the remaining gradients, with zeros for members that have none.
  void pack();

  void launch();
  void wait();

  // Puts the mean into `.grad` of every member that some rank packed.
  void hand_back(const Section& section);
  bool allocates_to_hand_back() const;

  void end_round();

  // Gives up its memory, which lives on for as long as gradients are views of it.
  void release();

 private:
  enum class State { empty, filling, packed, in_flight, summed };

  Slot* slot_of(size_t member) const {
    return context_.slot_table.parameter(plan_.members[member].index);
  }
  Scaling scaling() const { return context_.scaling(type_, device_); }
  void add_to(Packer& packer, size_t member, const at::Tensor& tensor) const;
  bool fits_view(size_t member, const at::Tensor& like) const;
  bool can_give_view(size_t member) const;
  bool can_move_in(size_t member) const;
  bool is_accumulating(size_t member) const;
  bool note_kept_gradients();
  at::Tensor new_memory() const;
  void allocate();
  void move_if_gradients_replaced();
  void pack_offered();
  std::vector<size_t> copy_originals();
  void keep_original(size_t member);

  BucketPlan plan_;
  int number_;
  const EngineContext& context_;
  std::vector<c10::DimVector> orders_;
  at::ScalarType type_;
  c10::Device device_;

  State state_ = State::empty;
  at::Tensor memory_;
  at::Tensor input_;  // If defined, gradients are packed here, and their mean lands in `memory_`.
  std::vector<BucketView> views_;
  Work work_;
  std::vector<bool> is_offered_;  // By member, for this round.
  std::vector<bool> is_absent_;   // By member: it has no gradient, and its place is not zeroed.
  std::vector<size_t> waiting_;   // Offered, and not packed yet.
  int64_t waiting_numel_ = 0;
};

}  // namespace bucketred
