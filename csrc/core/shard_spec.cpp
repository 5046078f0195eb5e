#include "core/shard_spec.h"

namespace bucketred {
namespace {

// Up to this many elements, an optimizer's fixed cost for a tensor outweighs that of its size.
constexpr int64_t kNarrowestSlice = 512;

// Keeps slices and runs aligned for vector instructions, in any type.
constexpr int64_t kStep = 16;

int64_t round_up(int64_t numel) { return (numel + kStep - 1) / kStep * kStep; }

}  // namespace

ShardSpec ShardPlanner::cut(int64_t numel) {
  return cut(numel, static_cast<int>(std::ranges::min_element(loads_) - loads_.begin()));
}

ShardSpec ShardPlanner::cut(int64_t numel, int first) {
  const auto ranks = static_cast<int>(loads_.size());
  const int64_t width = std::max(kNarrowestSlice, round_up((numel + ranks - 1) / ranks));
  const ShardSpec cut{numel, width, first, ranks};
  for (int rank = 0; rank < ranks; ++rank) loads_[rank] += cut.stop(rank) - cut.start(rank);
  return cut;
}

std::vector<Shares> lay_out_shares(std::span<const ShardSpec> cuts, int64_t most) {
  most = std::max(kStep, most / kStep * kStep);
  std::vector<Shares> buckets;
  std::vector<int64_t> filled;
  for (size_t member = 0; member < cuts.size(); ++member) {
    const ShardSpec& cut = cuts[member];
    for (int64_t done = 0; done < std::min(cut.width, cut.numel);) {
      if (buckets.empty() || buckets.back().share == most) {
        buckets.emplace_back().first_member = member;
        filled.assign(cut.ranks, 0);
      }
      Shares& bucket = buckets.back();
      bucket.members = member + 1 - bucket.first_member;
      const int64_t length = std::min(cut.width - done, most - bucket.share);
      int rank = cut.first;
      for (int64_t start = done; start < cut.numel; start += cut.width) {
        const int64_t numel = std::min(length, cut.numel - start);
        bucket.runs.push_back({bucket.members - 1, rank, start, numel, filled[rank]});
        bucket.share = std::max(bucket.share, filled[rank] += round_up(numel));
        rank = (rank + 1) % cut.ranks;
      }
      done += length;
    }
  }
  return buckets;
}

}  // namespace bucketred
