#pragma once

#include <c10/util/FunctionRef.h>

#include "comm/foreign.h"
#include "reducer/engine.h"

namespace bucketred {

struct GroupState;
class Reducer;

// Decides when a group's gradients leave while backward runs. It is called under the group's lock.
// This class launches planned buckets, in the group's LaunchOrder. An engine that has no plan
// derives its own: see GroupState::use_scheduler.
//
// Where collectives are ordered, a bucket that left during backward could be queued ahead of a
// user's collective on one rank and behind it on another, and both would wait for ever. So overlap
// begins only after a backward without such collectives, and ends for good when one turns up.
class Scheduler {
 public:
  // Runs an action unless the round has failed on this rank. If the action throws, the round fails.
  using UnlessFailed = c10::function_ref<void(c10::function_ref<void()>)>;

  explicit Scheduler(GroupState& group) : group_(group) {}
  virtual ~Scheduler() = default;

  // During backward.

  // Begins the round for a wrapper that backward has reached.
  virtual void enter(Reducer& reducer);

  // Some engine has filled a bucket.
  virtual void launch_ready();

  // The caller is about to launch a collective that is not the group's. `is_in_round` is whether it
  // is inside the round's backward. See [Note: foreign collectives].
  virtual void before_foreign(const foreign::Collective& collective, bool is_in_round);

  // Whether `before_foreign` concerns the calling thread outside a round too. It needs no lock.
  virtual bool launches_on_this_thread() const { return false; }

  // Another group takes part in this rank's backward. Ordered launches then wait for its end, where
  // the groups have an order. `may_have_launched` is false if the round has only just begun.
  void meet_other_group(bool may_have_launched);
  bool has_other_group() const { return has_other_group_; }

  // After backward, in this order.

  // Precedes every collective call, and frees the control channel on all ranks. After an
  // OutOfMemoryError it can be called again.
  virtual void quiesce(bool /*for_round*/) {}

  // Whether the user has launched an ordered collective in this backward, or in an earlier one.
  bool has_seen_foreign_ordered() const;

  // Sends the gradients that the scheduler itself holds. Collective.
  virtual void drain(UnlessFailed) {}

  // At any point of these: this rank's gradients no longer matter.
  virtual void void_round() {}

  virtual void end_round() {}

  // The ledger says that some rank has launched an ordered collective in backward.
  void note_foreign_ordered() { saw_foreign_ordered_ = true; }

  // Backward or a call is over, however it ended.
  void become_idle();

  // All ranks are at one point: a round is over, or a wrapper has been added.
  virtual void on_sync_point() {}

  // Throws if a rank inside `join()` could not do its part.
  virtual void check_can_join() const {}

  // The transport is about to go.
  virtual void break_off() {}

 protected:
  // Ends the overlap for good. The ranks first launch all that any of them has begun to.
  virtual void stop_overlap();

  bool may_backward_communicate() const;
  void on_another_thread(c10::function_ref<void()> action);

  GroupState& group_;

 private:
  bool may_overlap(const Reducer& reducer) const;
  bool has_ordered_overlap() const;
  void launch_early(Engine::Launch which);

  bool saw_foreign_ordered_ = false;
  bool wants_to_stop_ = false;  // This rank does, which the next ledger tells all.

  // While a backward runs.
  std::optional<uint64_t> ordered_at_start_;
  bool has_other_group_ = false;
};

}  // namespace bucketred
