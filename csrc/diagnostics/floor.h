#pragma once

#include <cstdint>
#include <span>

namespace bucketred::bench {

// The least that an all-reduce in shared memory has to do, for benchmarks to hold the transport
// against. The ranks meet, each averages its fixed share of all buffers and writes it to all, and
// they meet again. They spin on `counter`, which is shared and starts as zero.
//
// It shares no code with the transport.
void average_share(std::span<float* const> buffers, int64_t numel, int64_t& counter, int rank);

}  // namespace bucketred::bench
