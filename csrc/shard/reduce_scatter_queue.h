#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>

#include "comm/streams.h"
#include "core/requests.h"
#include "core/worker.h"
#include "shard/backlog.h"

namespace bucketred {

// Takes the whole gradients of a group's sharded wrappers, and leaves each rank its slices of their
// means. It is called under the group's lock, and has a thread of its own that serves
// the batches of a running backward.
//
// [Note: flushes]
// A plan would make every bucket wait for those ahead of it, and an idle expert would hold them all
// in memory. So there is no plan, and the ranks agree on each bucket as they go.
// 1. A gradient is taken out of `.grad` as it arrives. At each bucket cap's worth, the rank
//    *flushes*: it hands that batch to the queue's thread, and backward goes on.
// 2. For each batch, the threads of all ranks exchange Requests. A gradient is due once all ranks
//    have it, or when it has waited for one batch. A rank whose backward is over has only to
//    answer.
// 3. They reduce-scatter what is due. A rank gives what it has, or zeros. What arrives again goes
//    again, and the sums add up in the slice.
//
// Batches are cut by bytes, and never by time or by what earlier rounds were like. So the same
// backward is always summed in the same order, also after a restart.
//
// A rank that is two caps ahead of that thread waits, which bounds its memory. But the rank that it
// waits for may be blocked in a collective of the user's that this one has yet to reach. So it
// waits only so long, and then widens its Allowance. Where backward has shown no such collective, a
// rank that has not entered the round is taken to be slow, and is waited for.
class ReduceScatterQueue {
 public:
  enum class Pace {
    free,  // Buckets leave as soon as the ranks agree on them.
    // For an ordered transport that another communicator may use in backward. Buckets leave only
    // while all ranks are paused, each after the same number of the user's collectives.
    lock_step,
    at_end,  // They leave when backward is over.
  };

  struct Traffic {
    Pace pace = Pace::free;
    bool may_block = false;  // A peer may be waiting for this rank before it enters the round.
    uint64_t foreign = 0;    // The user's collectives since the last round.
    bool is_held_for_other_group = false;  // That is why the pace is `at_end`. For a warning.
  };

  // All ranks must have the same parameter groups, in the same order. Call these between rounds.
  void add(ParamGroup& param_group) { param_groups_.push_back(&param_group); }
  void remove(ParamGroup& param_group) { std::erase(param_groups_, &param_group); }
  bool has_param_groups() const { return !param_groups_.empty(); }

  // Whether the options of all of them let gradients leave during backward.
  bool may_overlap() const { return std::ranges::all_of(param_groups_, &ParamGroup::overlap); }

  // Begins a round, unless it has begun.
  void open();
  bool is_open() const { return is_open_; }

  // Like `open`, and tells the other ranks that this one's backward is running.
  void announce(ControlChannel& channel);

  // Takes a plain, contiguous gradient, which is ready on the current stream.
  void push(const ParamGroup& param_group, Index index, at::Tensor gradient);

  bool is_full() const { return filling_.is_full; }
  void flush(ControlChannel& channel, const Traffic& traffic);

  // In the middle of backward, ahead of a collective of the user's: serves the other ranks until
  // each pauses too or has ended its backward. All have then launched the same.
  void pause(ControlChannel& channel);

  // In place of `announce` and `flush`, for the OrderedScheduler, which exchanges the requests
  // itself. The queue's thread has no part in it.
  Requests make_requests(bool in_backward);
  void launch_agreed(const Requests& requests);

  // Sends all that is left, and serves the others until they have too. Collective. It returns the
  // error that has voided the round, if any, and throws if this rank is out of step.
  std::exception_ptr finish(ControlChannel& channel, uint64_t foreign);

  // This rank's gradients no longer matter. It begins the round if need be.
  void void_round();

  // Ends the round, and puts the ShardedGradients into `.grad`.
  void close();

  // Ends the round after an error that has broken the group.
  void break_off();

 private:
  struct Batch {
    Gradients gradients;
    int64_t bytes = 0;
    bool is_full = false;
    std::vector<c10::Stream> streams;  // For each device, one on which its gradients are ready.
    Traffic traffic;
    bool in_backward = true;
    bool pauses = false;
  };

  Batch cut_batch();
  void post(ControlChannel& channel, Batch batch);
  void wait_for_room(const Traffic& traffic);
  size_t count_parameters() const;
  void offer(Gradients fresh, bool is_overdue, Requests& requests);
  void follow_served();
  Requests serve(ControlChannel& channel, Batch& batch);
  void reset();

  std::vector<ParamGroup*> param_groups_;
  bool is_open_ = false;
  Streams arrivals_;
  Batch filling_;
  int64_t cap_ = 0;
  Allowance allowance_;

  // The thread's, until `finish` takes over.
  Gradients held_;
  Backlog backlog_;
  Streams served_;

  std::atomic<bool> is_void_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  size_t posted_ = 0, done_ = 0;  // Batches of this round.
  int64_t unserved_bytes_ = 0;
  std::optional<size_t> paused_for_;  // In lock step, the batch that backward is waiting for.
  bool is_moving_ = false;            // All ranks have come to the batch that is being served.
  std::exception_ptr fatal_;

  std::unique_ptr<Worker> worker_;  // Last, so that it ends first.
};

}  // namespace bucketred
