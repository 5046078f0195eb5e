#pragma once

#include "shard/ordered_scheduler.h"

namespace bucketred {

// The scheduler of a group that has sharded wrappers. It is called under the group's lock.
//
// Gradients leave through its ReduceScatterQueue. At stage 3 on an ordered transport, gathers and
// reduce-scatters need one launch order, so its OrderedScheduler drives that queue. The launches of
// either fall at other points of backward on each rank, so the planned buckets of the group's other
// wrappers wait for the end of backward.
//
// Sharding cannot afford to hold all gradients until then. So where the user's collectives would
// end the overlap of planned buckets, the queue goes on in lock step.
class ShardScheduler final : public Scheduler {
 public:
  explicit ShardScheduler(const Scheduler& previous) : Scheduler(previous) {}

  ReduceScatterQueue& queue() { return queue_; }
  OrderedScheduler& ordered() { return ordered_; }

  void enter(Reducer& reducer) override;
  void launch_ready() override;
  void before_foreign(const foreign::Collective& collective, bool is_in_round) override;
  bool launches_on_this_thread() const override { return ordered_.is_this_threads_pass(); }
  void quiesce(bool for_round) override;
  void drain(UnlessFailed unless_failed) override;
  void void_round() override { queue_.void_round(); }
  void end_round() override { queue_.close(); }
  void on_sync_point() override;
  void break_off() override;
  void check_can_join() const override;

 private:
  void stop_overlap() override;
  bool is_ordered() const;
  bool has_run_backward() const;
  bool needs_lock_step() const;
  uint64_t count_since_sync_point() const;

  ReduceScatterQueue queue_;
  OrderedScheduler ordered_{group_, queue_};

  // Counts of the user's collectives. Ranks can compare those since the last sync point, but not
  // those since the start of backward, which each enters at a point of its own.
  uint64_t ordered_at_sync_point_ = 0, ordered_before_round_ = 0;
  std::optional<uint64_t> any_at_start_;
  bool saw_foreign_any_ = false;  // In a backward of this rank's.
};

}  // namespace bucketred
