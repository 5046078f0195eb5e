// A group's calls for sharded wrappers.
#include "reducer/group.h"
#include "shard/sharding.h"

namespace bucketred {
namespace {

ShardEngine& sharding_of(Wrapper& wrapper) {
  return dynamic_cast<ShardEngine&>(wrapper.reducer->policy());
}

}  // namespace

std::vector<std::shared_ptr<Shard>> Group::shards(WrapperId id) {
  const Lock lock(mutex_);
  return sharding_of(require(id, "it")).param_group().shards;
}

void Group::update(WrapperId id, const std::vector<std::shared_ptr<Shard>>& shards,
                   const StepSlices& step) {
  const Lock lock = lock_for_user("optimizer.step()");
  const ParamGroup& param_group = sharding_of(require(id, "it")).param_group();
  MemoryCheck memory;
  while_busy([&] { update_weights(shards, param_group, step, memory); });
  if (!memory.has_failed()) return;
  for (const auto& [other, wrapper] : wrappers_) wrapper.reducer->clear_gradients();
  voided_ = Voided::announced;
  memory.check(
      "No weight has changed, and this step's gradients are cleared on every rank: go on with the "
      "next batch.");
}

void Group::broadcast(WrapperId id, const at::Tensor& flat, int source) {
  const Lock lock = lock_for_user("Writing sharded weights");
  const ParamGroup& param_group = sharding_of(require(id, "it")).param_group();
  while_busy([&] { broadcast_weights(flat, source, param_group); });
}

std::shared_ptr<Turns::UnitTable> Group::add_shelf(WrapperId id, Units units,
                                                   std::chrono::milliseconds patience) {
  const Lock lock = lock_for_user("bucketred.shard(...)");
  Wrapper& wrapper = require(id, "it");
  std::shared_ptr<Turns::UnitTable> shelf;
  while_busy([&] {
    shelf = turns_.add(std::move(units), sharding_of(wrapper).param_group().transport, patience);
  });
  return shelf;
}

bool Group::is_ordered(WrapperId id) {
  const Lock lock(mutex_);
  return require(id, "it").reducer->is_ordered();
}

void Group::with_turns(c10::function_ref<void(Turns&)> action) {
  check_not_forked();
  Lock lock(mutex_);
  await_abort(lock);
  if (state_ == State::broken) throw Error(Error::Kind::peer_lost, why_broken_);
  if (state_ == State::busy) {
    throw Error(Error::Kind::usage,
                "On this back end, sharded weights cannot be gathered inside a comm hook. Read "
                "them before backward or after it.");
  }
  try {
    action(turns_);
  } catch (const Error& error) {
    if (error.is_fatal()) break_off(error.what());
    throw;
  }
}

}  // namespace bucketred
