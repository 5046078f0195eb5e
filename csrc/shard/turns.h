#pragma once

#include <future>

#include "core/turn.h"
#include "shard/courier.h"
#include "shard/gather_backend.h"

namespace bucketred {

// The gathers of a group on an ordered transport, and with them its reduce-scatters. It is called
// under the group's lock.
//
// [Note: turns]
// A rank can launch a collective for another only where it knows that none of the user's can come
// between: inside our own calls. So no thread serves, and the ranks take *turns*.
// 1. A rank takes one whenever it goes on to another unit, or has a cap's worth of gradients. It
//    posts the units that it has ordered, and its Requests.
// 2. When the exchange is complete, all launch the union, in one order. A rank drops a unit that it
//    has not asked for.
// 3. A rank that has nothing more to ask for *stands*: at the end of an outermost forward, of
//    `serving()`, and before anything collective, also of the user's. It takes turns until all
//    others stand too.
//
// Inside a forward or a round, a rank *runs ahead*: it leaves its turn to a thread, and completes
// it when it takes the next. It asks a unit earlier to make up for that, so ranks that read what
// they read last time never wait for an exchange. Ranks that differ would then launch at different
// points, which is safe only while nothing else is launched there unannounced. So it is not done
// the first time, nor ever after a collective of the user's has been seen.
class Turns {
 public:
  // An unshard cache, as the ranks that serve it see it. It stays until all have closed it.
  struct UnitTable {
    class PendingGather;

    const Units units;
    Transport& transport;
    std::vector<PendingGather*> waiting;  // By unit: ordered, and not launched.
    std::atomic<bool> is_open = true;
  };

  struct Context {
    Courier& courier;
    std::function<std::shared_ptr<Transport>()> channel_owner;
    std::function<uint64_t()> foreign_collectives;
    std::function<bool()> may_overlap;
    std::function<bool()> has_neighbour;  // See Overlap.
  };

  explicit Turns(Context context) : context_(std::move(context)) {}
  ~Turns() { break_off(); }

  bool is_in_use() const { return !shelves_.empty(); }

  // Between rounds, on all ranks. A rank that reads without gradients, outside `serving()`, may
  // well be alone. It waits for a turn only for `patience`.
  std::shared_ptr<UnitTable> add(Units units, Transport& transport,
                                 std::chrono::milliseconds patience);

  std::unique_ptr<Delivery> order(UnitTable& shelf, size_t unit);
  void pass(const Unit& unit);
  void flush();

  void begin_forward();
  void end_forward();
  void begin_serving();
  void end_serving();

  // Whether the caller is inside an outermost forward or `serving()`, or in a backward that has
  // been started there, which may have a thread of its own. It needs no lock.
  bool is_this_threads_pass() const;

  // Afterwards, all ranks of that collective have launched the same. See [Note: foreign
  // collectives].
  void stand_before(Rendezvous rendezvous);

  // Afterwards the channel is free, on all ranks.
  void stand_for_collective();

  // Turns in which this rank has waited for the others while it was running.
  int64_t waits() const { return waits_; }

  void break_off();

 private:
  using Stand = Turn::Stand;
  static constexpr size_t kAll = SIZE_MAX;

  // Forward or backward.
  struct Pass {
    bool is_known = false;            // One has been watched to its end.
    std::optional<uint64_t> foreign;  // The user's collectives, as of its first turn.
  };

  Pass* current_pass();
  bool may_run_ahead();
  bool is_patient(Stand stand) const;
  void end(Pass& pass);
  void note_thread();
  void take();
  void stand(Stand stand);
  void post(Stand stand, bool runs_ahead);
  void complete(Stand stand);
  void launch_due();

  const Context context_;
  std::vector<std::shared_ptr<UnitTable>> shelves_;
  std::chrono::milliseconds patience_{};

  std::future<Turn> posted_;
  std::optional<Turn> completed_;
  size_t launched_ = 0;                // Its units, counted through all shelves.
  std::unique_ptr<Delivery> passing_;  // Another rank's.
  const Unit* last_read_ = nullptr;

  Pass forward_, backward_;
  std::optional<bool> forward_has_gradients_;  // Inside an outermost forward.
  int serving_ = 0;
  std::atomic<std::thread::id> thread_;
  Rendezvous rendezvous_;  // This and the next are for the turns that it posts now.
  bool awaits_round_ = false;
  bool is_careful_ = false;
  bool has_given_up_ = false;
  int64_t waits_ = 0;

  std::unique_ptr<Worker> worker_;
};

}  // namespace bucketred
