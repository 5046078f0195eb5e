#pragma once

#include <bitset>
#include <span>

#include "comm/shm/segment.h"
#include "kernels/job.h"

namespace bucketred::shm {

// One rank's call of a collective, as it shows it to the others.
struct alignas(64) Call {
  static constexpr size_t kMaxChunks = 512;
  static constexpr uint64_t kChunkUnit = 64 << 10;

  enum class Kind : uint8_t { all_reduce, reduce_scatter, all_gather, broadcast, all_to_all };

  // An all-to-all's `input` is a table of these: what the rank sends to each rank, and then where
  // it receives from each. Its `bytes` are one kChunkUnit for each pair of ranks.
  struct Part {
    Address address;
    uint64_t bytes;
  };

  // The same on all ranks.
  Kind kind;
  kernels::Type type;  // Of a reduction.
  int32_t source;      // Of a broadcast.
  uint64_t bytes;      // Of the larger tensor.

  Address input, output;
  double scale = 1;
  std::bitset<kMaxChunks> zero_chunks = {};  // Those of its input that count as zeros.

  // The units of work that it is cut into.
  uint64_t chunk_bytes() const;
  uint64_t chunks() const { return (bytes + chunk_bytes() - 1) / chunk_bytes(); }
};

// Carries out one chunk of a collective for all ranks, given the call of each: it reads their
// inputs and writes their outputs. A sum takes the ranks in order, so its bits do not depend on who
// works it out, or when.
void run_chunk(Segment& segment, std::span<const Call> calls, uint64_t chunk);

}  // namespace bucketred::shm
