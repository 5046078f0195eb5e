#pragma once

#include <c10/util/FunctionRef.h>

#include "comm/packer.h"
#include "core/shard_spec.h"

namespace bucketred {

// Whole tensors, and the runs of their elements that make up each rank's share of one collective.
// See [Note: slices]. One thread at a time may use it.
struct SlicedBucket {
  using RunFilter = std::function<bool(const Run&)>;

  at::Tensor share(int rank) const { return buffer.narrow(0, rank * layout.share, layout.share); }

  // Lists the chosen runs. `memory` has the shares of all ranks, or only that of those runs.
  Packer packer(const at::Tensor& memory, const RunFilter& is_chosen) const;

  Shares layout;
  std::vector<at::Tensor> wholes = {};  // By member. Plain and contiguous.
  at::Tensor buffer = {};
};

// The same for a mean, in which a whole tensor that is undefined counts as zeros.
struct ReduceScatterBucket : SlicedBucket {
  // Where this rank's part of a member's mean goes.
  struct Slice {
    at::Tensor tensor;
    int64_t start;  // Of its first element, in the whole.
    bool adds;      // To what it holds.
  };

  void unpack(c10::function_ref<Slice(size_t member)> slice_of) const;
  void drop_wholes() { wholes.assign(wholes.size(), {}); }

  // For the transport. Allocates the buffer and fills it. One that provides `addends` passes the
  // runs that it could read where they lie, and those that need no cast or scaling are skipped.
  void pack(Transport& transport, RunFilter may_skip);
  bool is_skipped(const Run& run) const {
    return skips && wholes[run.member].defined() && skips(run);
  }

  at::ScalarType wire;
  c10::Device device;
  bool is_cast;
  FlagSink* flag_sink;
  std::vector<const void*> owners = {};  // By member, for the flag sink.

  // Set by `pack`.
  int rank = 0;
  Scaling scaling = {};
  RunFilter skips = nullptr;

  // Each rank's values of this rank's share, for `unpack` to add up straight into the slices. A
  // transport that leaves the sum in this rank's share of the buffer provides none.
  std::vector<at::Tensor> addends = {};
};

}  // namespace bucketred
