#pragma once

#include "comm/shm.h"
#include "shard/gather_backend.h"

namespace bucketred {

// Keeps the shares in a segment of their own, from which any rank copies them when it likes. Its
// pages stay until the last rank has let go, so a reader needs nothing of the others, not even that
// they are alive.
std::unique_ptr<GatherBackend> make_shared_gather_backend(Units units, SharedMemory memory);

}  // namespace bucketred
