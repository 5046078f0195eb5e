#pragma once

#include "reducer/group.h"
#include "shard/ordered_scheduler.h"

namespace bucketred {

// Gathers through the OrderedScheduler of the wrapper's group. Collective.
std::unique_ptr<GatherBackend> make_ordered_gather_backend(Units units,
                                                           std::shared_ptr<Group> group,
                                                           WrapperId wrapper,
                                                           std::chrono::milliseconds patience);

// Runs `action` under the group's lock. It may be called inside forward or backward.
void with_ordered_scheduler(Group& group, c10::function_ref<void(OrderedScheduler&)> action);

}  // namespace bucketred
