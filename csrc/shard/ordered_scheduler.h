#pragma once

#include <future>

#include "core/negotiation.h"
#include "reducer/group_state.h"
#include "shard/gather_backend.h"
#include "shard/reduce_scatter_queue.h"
#include "shard/share_client.h"

namespace bucketred {

// Launches a group's gathers on an ordered transport, and with them its reduce-scatters. It is
// called under the group's lock. A thread of its own runs the exchanges that nobody waits for.
//
// [Note: negotiated order]
// A rank can launch a collective for another only where it knows that none of the user's can come
// between: inside our own calls. So no thread launches, and the ranks negotiate each launch.
// 1. A rank negotiates whenever it goes on to another unit, or has a bucket's worth of gradients.
//    It posts the units that it has ordered, and its Requests.
// 2. When the exchange is complete, all launch the union, in one order. A rank drops a unit that it
//    has not asked for.
// 3. A rank that has nothing more to ask for is at a *barrier*: at the end of an outermost forward,
//    of `serving()`, and before anything collective, also of the user's. It goes on negotiating
//    until all others are at one too.
//
// Inside a forward or a round, a rank *runs ahead*: it leaves the exchange to the thread, and
// completes it when it posts the next. It asks a unit earlier to make up for that, so ranks that
// read what they read last time never wait for an exchange. Ranks that differ would then launch at
// different points, which is safe only while nothing else is launched there unannounced. So it is
// not done the first time, nor ever after a collective of the user's has been seen.
//
// Outside a step, the others may never come: see [Note: reading alone].
class OrderedScheduler {
 public:
  class PendingGather;

  // The units of one UnshardCache. This rank serves them until all ranks have closed the table.
  struct UnitTable {
    const Units units;
    Transport& transport;
    const std::shared_ptr<ShareClient> client;  // It may be null.
    std::vector<PendingGather*> waiting;        // By unit: ordered, and not launched.
    std::atomic<bool> is_open = true;
    bool is_being_written = false;  // By another thread than the one that reads.
  };

  OrderedScheduler(GroupState& group, ReduceScatterQueue& queue) : group_(group), queue_(queue) {}
  ~OrderedScheduler() { break_off(); }

  bool is_in_use() const { return !tables_.empty(); }

  // Between rounds, on all ranks. A rank that runs a forward without gradients, outside
  // `serving()`, may well be alone. It waits for the others only for `patience`.
  std::shared_ptr<UnitTable> add(Units units, Transport& transport,
                                 std::chrono::milliseconds patience,
                                 std::shared_ptr<ShareClient> client);

  std::unique_ptr<UnshardHandle> order(UnitTable& table, size_t unit);
  void before_read(UnitTable& table, size_t unit);
  void flush();

  void begin_forward();
  void end_forward();
  void begin_serving();
  void end_serving();

  // Whether the caller is inside an outermost forward or `serving()`, or in a backward that has
  // been started there, which may have a thread of its own. It needs no lock.
  bool is_this_threads_pass() const;

  // Afterwards, all ranks of that collective have launched the same. See
  // [Note: foreign collectives].
  void before_foreign(Rendezvous rendezvous);

  // Afterwards the control channel is free, on all ranks.
  void before_collective();

  // Negotiations for which this rank has waited, other than at a barrier.
  int64_t waits() const { return waits_; }

  // Units that it has read from the servers of the others.
  int64_t lone_gathers() const { return lone_gathers_; }

  void break_off();

 private:
  using Barrier = Negotiation::Barrier;
  static constexpr size_t kAll = SIZE_MAX;

  // Forward or backward.
  struct Pass {
    bool is_known = false;            // One has been observed to its end.
    std::optional<uint64_t> foreign;  // The user's collectives, as of its latest negotiation.
  };

  Pass* current_pass();
  bool may_run_ahead();
  bool is_alone(UnitTable& table);
  void set_turn(uint64_t number);
  bool waits_for_ever(Barrier barrier) const;
  void end(Pass& pass);
  void note_thread();
  void negotiate();
  void wait_at(Barrier barrier);
  void post(Barrier barrier, bool runs_ahead = false);
  void complete(Barrier barrier);
  void launch_due();

  GroupState& group_;
  ReduceScatterQueue& queue_;
  std::vector<std::shared_ptr<UnitTable>> tables_;
  std::chrono::milliseconds patience_{};

  uint64_t posts_ = 0;
  std::future<Negotiation> posted_;
  std::optional<Negotiation> completed_;
  size_t launched_ = 0;                        // Of its units, counted through all tables.
  std::unique_ptr<UnshardHandle> for_others_;  // The last gather that only other ranks asked for.
  const Unit* last_read_ = nullptr;

  Pass forward_, backward_;
  std::optional<bool> forward_has_gradients_;  // Inside an outermost forward.
  bool awaits_backward_ = false;  // A forward with gradients has run since the last collective.
  int serving_ = 0;
  std::atomic<std::thread::id> thread_;
  bool saw_foreign_ = false;
  bool has_given_up_ = false;
  int64_t waits_ = 0, lone_gathers_ = 0;

  // For the negotiations that it posts now.
  Rendezvous rendezvous_;
  bool awaits_round_ = false;

  std::unique_ptr<Worker> worker_;
};

}  // namespace bucketred
