#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/roster.h"

namespace bucketred {

// Every member of a bucket starts on a multiple of this many bytes.
constexpr int64_t kAlignment = 16;

// The size in bytes at which each bucket is closed. The last one holds for all further buckets, so
// there must be one.
using Caps = std::vector<int64_t>;

struct Member {
  Index index;
  int64_t offset;  // In elements.
  int64_t numel;

  bool operator==(const Member&) const = default;
};

// The members of a bucket share one element type and one device.
struct BucketPlan {
  std::vector<Member> members;
  int64_t numel = 0;    // With the padding between members.
  bool at_end = false;  // Its members are habitually late, so it waits for the end of backward.

  bool operator==(const BucketPlan&) const = default;
};

// Buckets in launch order. All ranks hold the same plan.
struct Plan {
  static constexpr int32_t kOutside = -1;

  std::vector<BucketPlan> buckets;
  std::vector<int32_t> bucket_of;   // By Index, or kOutside.
  std::vector<uint32_t> member_of;  // By Index: its number within that bucket.

  bool operator==(const Plan&) const = default;
};

// Puts `early` into buckets in the order given, followed by `late` in buckets of their own.
Plan make_plan(std::span<const RosterEntry> parameters, std::span<const Index> early,
               std::span<const Index> late, const Caps& caps);

}  // namespace bucketred
