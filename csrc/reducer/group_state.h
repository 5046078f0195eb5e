#pragma once

#include <map>

#include "comm/mesh.h"
#include "core/launch_order.h"
#include "core/notices.h"
#include "monitor/rank_status.h"
#include "reducer/membership.h"
#include "reducer/reducer.h"
#include "reducer/scheduler.h"

namespace bucketred {

enum class Voided {
  no,
  here,       // By this rank's own failure.
  announced,  // The user gets an Error that says so.
};

// All that a Group's lock guards. The group's Round, Scheduler and Membership work on it.
struct GroupState {
  enum class Phase { idle, in_backward, busy, broken };

  GroupState(Mesh mesh, std::unique_ptr<Membership> membership, ProcessCallbacks& process)
      : process(process), mesh(std::move(mesh)), membership(std::move(membership)) {}

  ControlChannel& channel() const { return mesh.control()->channel(); }

  // Null if the wrapper is closed, or has left the group because another rank closed it.
  Reducer* find(WrapperId id) const;

  // Throws where `find` gives null. `call` is for the message.
  Reducer& require(WrapperId id, const char* call = "it") const;

  bool any_reducer(c10::function_ref<bool(const Reducer&)> test) const;
  void clear_gradients();
  Ledger empty_ledger() const;

  // Whether launches ahead of the ledger must be announced. See [Note: notices].
  bool needs_notices() const;

  // Launches what may leave before the ledger. See LaunchOrder. `launch` does it for one wrapper,
  // given with its position in that order, and returns whether all of its buckets have left.
  void launch_as_predicted(c10::function_ref<bool(Reducer&, size_t position)> launch);

  // Getting it needs no lock.
  Scheduler& scheduler() const { return *scheduler_; }

  // For an engine that has a scheduler of its own: the first call, between rounds, replaces the
  // group's for good.
  template <typename Own>
  Own& use_scheduler() {
    if (!own_scheduler_) {
      own_scheduler_ = std::make_unique<Own>(default_scheduler_);
      scheduler_ = own_scheduler_.get();
    }
    return dynamic_cast<Own&>(*own_scheduler_);
  }

  ProcessCallbacks& process;
  Mesh mesh;

 private:
  // The members' order is the reverse of that in which they can be destroyed.
  Scheduler default_scheduler_{*this};
  std::unique_ptr<Scheduler> own_scheduler_;
  std::atomic<Scheduler*> scheduler_ = &default_scheduler_;

 public:
  std::map<WrapperId, std::unique_ptr<Reducer>> reducers;
  WrapperId next_id = 0;
  LaunchOrder launch_order;
  Notices notices;
  std::unique_ptr<Membership> membership;

  Phase phase = Phase::idle;
  Voided voided = Voided::no;  // Whether the last round was, with no forward since.
  std::shared_ptr<monitor::RankStatus> rank_status = std::make_shared<monitor::RankStatus>();

  // Set inside `join()`. It runs before each round launches anything, and may call
  // `Group::all_gather_bytes`. If it throws, there is no round.
  std::function<JoinStatus()> join_sync;
  JoinStatus join_status;
};

}  // namespace bucketred
