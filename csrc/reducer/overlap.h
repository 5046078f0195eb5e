#pragma once

#include "reducer/process.h"
#include "reducer/round.h"

namespace bucketred {

// Decides whether a group's gradients may leave while backward runs. It is called under the group's
// lock.
//
// Where collectives are ordered, a bucket that left during backward could be queued ahead of a
// user's collective on one rank and behind it on another, and both would wait for ever.
class Overlap {
 public:
  Overlap(const Wrappers& wrappers, const Courier& courier, Process& process)
      : wrappers_(wrappers), courier_(courier), process_(process) {}

  bool allows(const Reducer& reducer, const Attendance& attendance) const;

  // Whether some rank may have ordered collectives under way in this backward that others have not
  // launched yet. The same on all ranks.
  bool is_possible(const Attendance& attendance) const;

  // Whether the options of all sharded wrappers do.
  bool allows_shards() const;

  // The same rules, but that sharding cannot afford to hold all gradients until backward ends.
  Courier::Traffic traffic() const;

  // The user's collectives are counted from the first of these to the second, for the ledger.
  void begin_round(const Reducer& reducer);
  Foreign review_backward();
  void end_backward();

  // Some rank has used another communicator during backward.
  void note_crowding() { crowded_ = true; }
  void note_crowding_from_next_round() { will_be_crowded_ = true; }  // The ledger tells all.

  // Another group takes part in this rank's backward. Their launches then wait for its end, where
  // the groups have an order.
  void note_neighbour() { has_neighbour_ = true; }
  bool has_neighbour() const { return has_neighbour_; }

  // Whether that makes a sharded wrapper keep whole gradients, against its options.
  bool neighbour_holds_shards() const;

  // All ranks are at one point: a round, or the making of a wrapper, is over.
  void come_to_rest();

 private:
  bool allows_when_alone(const Reducer& reducer, const Attendance& attendance) const;
  bool are_shards_watched() const;
  bool needs_lock_step() const;
  Foreign count_foreign() const;
  bool shards_in_order() const;
  bool communicates() const;

  const Wrappers& wrappers_;
  const Courier& courier_;
  Process& process_;

  // Another communicator has been seen at work during backward. See Transport::is_ordered.
  bool crowded_ = false, will_be_crowded_ = false;

  // For sharding. The same on any communicator, on this rank, and the count at the last round's
  // end.
  bool is_talkative_ = false;
  uint64_t foreign_at_rest_ = 0;

  // While a backward runs.
  std::optional<uint64_t> foreign_at_start_, all_at_start_;
  bool has_neighbour_ = false;
};

}  // namespace bucketred
