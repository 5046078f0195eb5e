#pragma once

#include <functional>

#include "reducer/memory_check.h"
#include "shard/shard.h"

namespace bucketred {

// Updates this rank's slices of the parameters of shards [begin, end), in the parameters' own
// memory. It must not throw, because the other ranks go on.
using StepSlices = std::function<void(size_t begin, size_t end)>;

// Steps the shards a few at a time, and gives all ranks each one's new slices, in place, while the
// next few step. At stage 3, a sharded parameter's slices stay where they are. All ranks must pass
// the same shards, in an order that keeps each type together. If `memory` fails, nothing has
// stepped.
void update_weights(std::span<const std::shared_ptr<Shard>> shards, const ParamGroup& param_group,
                    const StepSlices& step, MemoryCheck& memory);

// Gives a flat tensor the values that it has on `source`, half a cap at a time.
void broadcast_weights(const at::Tensor& flat, int source, const ParamGroup& param_group);

}  // namespace bucketred
