#pragma once

#include "depot/supply.h"
#include "transport/shm.h"

namespace bucketred {

// Keeps the shares in a segment of their own, from which any rank copies them when it likes. Its
// pages stay until the last rank has let go, so a reader needs nothing of the others, not even that
// they are alive.
std::unique_ptr<Supply> make_shared_supply(Units units, SharedMemory memory);

}  // namespace bucketred
