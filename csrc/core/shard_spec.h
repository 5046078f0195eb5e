#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace bucketred {

// [Note: slices]
// Sharding cuts each parameter on its own, so no optimizer state moves when parameters are
// added, unfrozen or idle. A *slice* is a run of a parameter's elements in row-major order,
// whatever its strides. Slice 0 belongs to rank `first`, and the others to the ranks that follow,
// round the group. A small parameter has fewer slices than ranks, and the other ranks hold none.
struct ShardSpec {
  int64_t numel = 0;
  int64_t width = 1;  // Of each slice but the last.
  int first = 0;
  int ranks = 1;

  int64_t start(int rank) const { return std::min(numel, (rank - first + ranks) % ranks * width); }
  int64_t stop(int rank) const { return std::min(numel, start(rank) + width); }

  bool operator==(const ShardSpec&) const = default;
};

// Cuts parameters one by one, and gives the small ones to the ranks that have least so far.
class ShardPlanner {
 public:
  explicit ShardPlanner(int ranks) : loads_(ranks) {}

  ShardSpec cut(int64_t numel);
  ShardSpec cut(int64_t numel, int first);

 private:
  std::vector<int64_t> loads_;
};

// A part of a slice, and its place in the share of the slice's rank.
struct Run {
  size_t member;  // Counted from the layout's first.
  int rank;
  int64_t start;  // In the parameter.
  int64_t numel;
  int64_t offset;
};

// The bucket of one reduce-scatter or all-gather: a share of equal size for each rank.
struct Shares {
  size_t first_member = 0;
  size_t members = 0;
  int64_t share = 0;      // In elements.
  std::vector<Run> runs;  // Those of one rank are in the order of their offsets.
};

// Fills buckets whose shares have at most `most` elements. A large parameter spans several, so that
// no bucket is a second copy of it.
std::vector<Shares> lay_out_shares(std::span<const ShardSpec> cuts, int64_t most);

}  // namespace bucketred
