#pragma once

#include "reducer/group.h"
#include "shard/reduce_scatter_queue.h"

namespace bucketred {

// Gives each rank its slice of every mean, as in ZeRO. It is called under the group's lock.
//
// For gradients, the stages differ in one thing. At stage 1 a backward may stay local and leave
// whole gradients, and at stages 2 and 3 every backward is a round.
class ShardEngine final : public Engine {
 public:
  ShardEngine(const EngineContext& context, GroupState& group, int stage,
              MakeShardedGrad make_grad);
  ~ShardEngine() override;

  // Null if the reducer has another engine.
  static ShardEngine* of(const Reducer& reducer) {
    return dynamic_cast<ShardEngine*>(&reducer.engine());
  }

  // Throws if the wrapper has left the group.
  static const ParamGroup& param_group(const GroupState& group, WrapperId id) {
    return dynamic_cast<ShardEngine&>(group.require(id).engine()).param_group_;
  }

  // Gives the queue the gradients that are still in `.grad`.
  void enqueue_rest();

  void rebuild() override;
  bool needs_round() const override;
  void begin_round() override;
  bool on_gradient(Slot& slot, const Arrival& arrival) override;
  void report(Section section) override;
  void review(const Section& section) override;
  void settle(const Section& section) override;
  void end_round() override;
  void release(Release what) override;

 private:
  void cut_parameters();
  void enqueue(Slot& slot);

  const EngineContext& context_;
  const SlotTable& slot_table_;
  ReduceScatterQueue& queue_;

  ParamGroup param_group_;
  std::vector<bool> is_taken_;  // By Index, in this round.
  bool is_cut_ = false;         // `settle` has done the work of the `rebuild` that follows it.
  bool has_warned_of_stall_ = false, has_warned_of_other_group_ = false;
};

// Updates this rank's slices of the parameters of shards [begin, end), in the parameters' own
// memory. It must not throw, because the other ranks go on.
using StepSlices = std::function<void(size_t begin, size_t end)>;

// The optimizer's step, which follows `Group::assemble`. Steps the shards a few at a time, and
// gives all ranks each one's new slices, in place, while the next few step. At stage 3, a sharded
// parameter's slices stay where they are. All ranks must pass the same shards, in an order that
// keeps each type together.
void update_weights(Group& group, WrapperId id, const std::vector<std::shared_ptr<Shard>>& shards,
                    const StepSlices& step);

// Gives a flat tensor the values that it has on `source`, half a cap at a time. Collective.
void broadcast_weights(Group& group, WrapperId id, const at::Tensor& flat, int source);

}  // namespace bucketred
