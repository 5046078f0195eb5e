#pragma once

#include <chrono>

#include "liveness/tripwire.h"
#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace bucketred {

// What the ranks of a host have set up together. It serves one transport.
struct SharedMemory {
  std::shared_ptr<shm::Segment> segment;
  std::chrono::milliseconds timeout;

  // A thread of each rank may sum while backward runs. Without a core for it, it would only take
  // turns with backward, and evict its data.
  bool has_spare_cores;

  std::shared_ptr<Tripwire> tripwire;
};

// A transport through the memory of one host: for the channel, and for CPU tensors. It leaves those
// of devices to `devices`.
std::unique_ptr<Transport> make_shm_transport(SharedMemory memory,
                                              std::shared_ptr<Transport> devices);

}  // namespace bucketred
