#pragma once

#include "comm/communicator.h"
#include "shard/gather_backend.h"

namespace bucketred {

// Asks each other rank's GatherServer for its share. A device's shares go through the host.
std::unique_ptr<GatherBackend> make_served_gather_backend(
    Units units, std::shared_ptr<Communicator> communicator);

}  // namespace bucketred
