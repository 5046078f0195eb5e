#pragma once

#include "comm/shm/segment.h"
#include "comm/transport.h"
#include "monitor/abort_signal.h"

namespace bucketred {

// What the ranks of a host have set up together. It serves one transport.
struct SharedMemory {
  std::shared_ptr<shm::Segment> segment;
  std::chrono::milliseconds timeout;

  // A thread of each rank may sum while backward runs. Without a core for it, it would only
  // compete with backward, and evict its data.
  bool has_spare_cores;

  std::shared_ptr<AbortSignal> abort_signal;
};

// A transport through the memory of one host: for the channel, and for CPU tensors. It leaves those
// of devices to `devices`.
std::unique_ptr<Transport> make_shm_transport(SharedMemory memory,
                                              std::shared_ptr<Transport> devices);

}  // namespace bucketred
