#pragma once

#include "shard/ordered_scheduler.h"
#include "shard/shard_engine.h"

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

  void enter(Reducer& reducer) override {
    ordered_.is_in_use() ? queue_.open() : queue_.announce(group_.channel());
    Scheduler::enter(reducer);
    if (queue_.has_param_groups() && !saw_foreign_any_ && !any_at_start_) {
      any_at_start_ = group_.process.count_foreign_any();
    }
  }

  void launch_ready() override {
    using Pace = ReduceScatterQueue::Pace;
    if (!queue_.has_param_groups()) return Scheduler::launch_ready();
    if (!queue_.is_full()) return;
    if (ordered_.is_in_use()) return ordered_.flush();
    ReduceScatterQueue::Traffic traffic;
    traffic.may_block = has_other_group() || saw_foreign_any_ || !has_run_backward();
    if (!queue_.may_overlap()) {
      traffic.pace = Pace::at_end;
    } else if (has_other_group() && is_ordered()) {
      traffic.pace = Pace::at_end;
      traffic.is_held_for_other_group = true;
    } else if (needs_lock_step()) {
      traffic.pace = Pace::lock_step;
      traffic.foreign = count_since_sync_point();
    }
    queue_.flush(group_.channel(), traffic);
  }

  void before_foreign(const foreign::Collective& collective, bool is_in_round) override {
    if (ordered_.is_in_use()) {
      if (!is_in_round && !ordered_.is_this_threads_pass()) return;
      // Sends on the host need not pair up one by one, and no call tells when the last has come.
      if (collective.pairwise_on && !collective.is_ordered) return;
      return on_another_thread([&] { ordered_.before_foreign(collective.rendezvous); });
    }
    // The queue's thread goes on launching while this one waits on the host.
    if (queue_.has_param_groups() && !collective.is_ordered) return;
    Scheduler::before_foreign(collective, is_in_round);
  }

  bool launches_on_this_thread() const override { return ordered_.is_this_threads_pass(); }

  void quiesce(bool for_round) override {
    if (for_round) queue_.open();  // Ranks that are still in backward may send gradients meanwhile.
    ordered_.before_collective();
    if (!for_round) return;
    if (const std::optional<uint64_t> before = std::exchange(any_at_start_, std::nullopt)) {
      saw_foreign_any_ |= group_.process.count_foreign_any() != *before;
    }
    ordered_before_round_ = count_since_sync_point();
  }

  void drain(UnlessFailed unless_failed) override {
    for (const auto& [id, reducer] : group_.reducers) {
      ShardEngine* engine = ShardEngine::of(*reducer);
      if (engine && reducer->part.in_round) unless_failed([&] { engine->enqueue_rest(); });
    }
    if (const std::exception_ptr error = queue_.finish(group_.channel(), ordered_before_round_)) {
      unless_failed([&] { std::rethrow_exception(error); });
    }
  }

  void void_round() override { queue_.void_round(); }
  void end_round() override { queue_.close(); }

  void on_sync_point() override {
    if (is_ordered()) ordered_at_sync_point_ = group_.process.count_foreign_ordered();
  }

  void break_off() override {
    ordered_.break_off();
    queue_.break_off();
  }

  void check_can_join() const override {
    if (!ordered_.is_in_use()) return;
    throw Error(
        Error::Kind::usage,
        "On this back end, a rank that has joined could not serve the weights of the stage 3 "
        "model on the same process group. In place of join(), let a rank that has no batch "
        "call model.reduce().");
  }

 private:
  void stop_overlap() override {
    if (ordered_.is_in_use()) return;
    if (!queue_.has_param_groups()) return Scheduler::stop_overlap();
    const bool has_overlapped = is_ordered() && queue_.may_overlap() && !needs_lock_step();
    note_foreign_ordered();
    if (has_overlapped) on_another_thread([&] { queue_.pause(group_.channel()); });
  }

  bool is_ordered() const {
    return group_.any_reducer(
        [](const Reducer& reducer) { return ShardEngine::of(reducer) && reducer.is_ordered(); });
  }

  bool has_run_backward() const {
    return !group_.any_reducer([](const Reducer& reducer) {
      return ShardEngine::of(reducer) && !reducer.has_run_backward;
    });
  }

  bool needs_lock_step() const {
    return is_ordered() && (!has_run_backward() || may_backward_communicate());
  }

  uint64_t count_since_sync_point() const {
    return is_ordered() ? group_.process.count_foreign_ordered() - ordered_at_sync_point_ : 0;
  }

  ReduceScatterQueue queue_;
  OrderedScheduler ordered_{group_, queue_};

  // Counts of the user's collectives. Ranks can compare those since the last sync point, but not
  // those since the start of backward, which each enters at a point of its own.
  uint64_t ordered_at_sync_point_ = 0, ordered_before_round_ = 0;
  std::optional<uint64_t> any_at_start_;
  bool saw_foreign_any_ = false;  // In a backward of this rank's.
};

}  // namespace bucketred
