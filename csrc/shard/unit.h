#pragma once

#include <ATen/core/Tensor.h>

#include "core/shard_spec.h"

namespace bucketred {

// Parameters of one type and device that are gathered together. The *whole* unit has them end to
// end. A rank's *share* has its slices of them, cut as their gradients are. Its layout never
// changes, so any thread may read it.
struct Unit {
  Unit(std::vector<ShardSpec> cuts, int rank, at::ScalarType type, c10::Device device);

  int ranks() const { return cuts.front().ranks; }
  int64_t width() const { return static_cast<int64_t>(c10::elementSize(type)); }
  int64_t bytes() const { return numel * width(); }

  // Where a run lies in the whole.
  int64_t place_of(const Run& run) const { return offsets[run.member] + run.start; }

  // This rank's slice of a member, in the share's memory.
  at::Tensor slice_of(size_t member) const;

  at::Tensor allocate(int64_t elements, c10::Device where) const;

  // Gives it a share in ordinary memory, or in the host's, pinned beside a device.
  void allocate_share(bool is_offloaded);

  // Copies the runs of `owner` from its share into the whole, or those of all ranks from theirs.
  void unpack(const at::Tensor& from, std::optional<int> owner, const at::Tensor& whole) const;

  // Whether the shares of all ranks, end to end, are the whole as they are.
  bool needs_no_unpacking() const;

  std::vector<ShardSpec> cuts;
  int rank;
  at::ScalarType type;
  c10::Device device;
  Shares shares;
  std::vector<int64_t> offsets;  // Of the members in the whole.
  int64_t numel = 0;
  at::Tensor share;
};

using Units = std::vector<Unit>;

}  // namespace bucketred
