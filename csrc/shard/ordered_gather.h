#pragma once

#include "shard/shard_scheduler.h"

namespace bucketred {

// Runs `action` under the group's lock. It may be called inside forward or backward.
inline void with_ordered_scheduler(Group& group,
                                   c10::function_ref<void(OrderedScheduler&)> action) {
  group.run_locked([&](GroupState& state) {
    if (state.phase == GroupState::Phase::busy) {
      throw Error(Error::Kind::usage,
                  "On this back end, sharded weights cannot be gathered inside a comm hook. Read "
                  "them before backward or after it.");
    }
    action(state.use_scheduler<ShardScheduler>().ordered());
  });
}

// Gathers through the OrderedScheduler of the wrapper's group, under that group's lock.
class OrderedGatherBackend final : public GatherBackend {
 public:
  // Collective. The client is null if there is no other rank, or no unit.
  OrderedGatherBackend(Units units, std::shared_ptr<Group> group, WrapperId wrapper,
                       std::chrono::milliseconds patience, std::shared_ptr<ShareClient> client)
      : group_(std::move(group)) {
    const Group::Locked locked = group_->lock_idle("bucketred.shard(...)");
    Transport& transport = ShardEngine::param_group(locked.state, wrapper).transport;
    scheduler_ = &locked->use_scheduler<ShardScheduler>().ordered();
    group_->run_collective(
        locked, [&] { table_ = scheduler_->add(std::move(units), transport, patience, client); });
  }

  ~OrderedGatherBackend() override { table_->is_open = false; }

  const Units& units() const override { return table_->units; }

  void run_locked(c10::function_ref<void()> action) override {
    with_ordered_scheduler(*group_, [&](OrderedScheduler&) {
      const std::thread::id thread = writer;
      table_->is_being_written =
          thread != std::thread::id() && thread != std::this_thread::get_id();
      action();
    });
  }

  Prefetch prefetch() const override { return Prefetch::beyond_cap; }
  bool order_reads_after_write() override {
    if (table_->client) table_->client->own().note_written();
    return true;
  }
  std::unique_ptr<UnshardHandle> start(size_t unit) override {
    return scheduler_->order(*table_, unit);
  }
  void before_read(size_t unit) override { scheduler_->before_read(*table_, unit); }

 private:
  const std::shared_ptr<Group> group_;
  OrderedScheduler* scheduler_;
  std::shared_ptr<OrderedScheduler::UnitTable> table_;
};

}  // namespace bucketred
