#pragma once

#include "depot/supply.h"
#include "reducer/group.h"

namespace bucketred {

// Gathers in the turns of the wrapper's group. Collective. See [Note: turns].
std::unique_ptr<Supply> make_ordered_supply(Units units, std::shared_ptr<Group> group,
                                            WrapperId wrapper, std::chrono::milliseconds patience);

}  // namespace bucketred
