#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <unordered_set>

#include "core/placement.h"
#include "core/plan.h"

namespace bucketred {

struct Options {
  Placement placement;  // Of all parameters but an inner wrapper's slices.
  Caps caps;
  bool overlap;
  bool shared_memory;  // Its group must have been given that transport.
  bool sync_at_start;
  bool protect_kept_gradients;            // False for gradient_as_bucket_view.
  std::unordered_set<std::string> fresh;  // Without `sync_at_start`, these are synced all the same.
  bool lazy_buckets;                      // A bucket's memory lasts only as long as its gradients.
};

// How a wrapper's gradients travel, where that is not as they are.
struct Route {
  std::optional<at::ScalarType> wire;  // For real, dense gradients.
  bool hooked = false;                 // See [Note: comm hooks].

  bool operator==(const Route&) const = default;
};

// Who takes part in a round inside `join()`. A rank that has joined gives zeros.
struct JoinStatus {
  std::optional<int> divisor;        // In place of the number of ranks.
  std::optional<int> buffer_source;  // Set if any rank has joined: one that has not.
};

}  // namespace bucketred
