#pragma once

#include "reducer/group.h"
#include "shard/gather_backend.h"

namespace bucketred {

// Gathers in the turns of the wrapper's group. Collective. See [Note: turns].
std::unique_ptr<GatherBackend> make_ordered_gather_backend(Units units,
                                                           std::shared_ptr<Group> group,
                                                           WrapperId wrapper,
                                                           std::chrono::milliseconds patience);

}  // namespace bucketred
