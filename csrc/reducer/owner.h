#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "core/descriptor.h"
#include "core/plan.h"

namespace bucketred {

class Shard;

// One named tensor of a module.
struct Entry {
  std::string name;
  Role role;
  at::Tensor tensor;  // May be undefined for a sharded one.
  bool lazy;
  bool expects_sparse;  // Its module says that its gradient will be sparse.
};

struct Listing {
  std::vector<Entry> entries;  // Parameters first.
  bool communicates;  // Its backward runs collectives of its own: SyncBatchNorm, DTensor, FSDP.
};

struct Options {
  Caps caps;
  bool overlap;
  bool shared_memory;  // Its group must have been given that transport.
  bool sync_at_start;
  bool protect_kept_gradients;            // False for gradient_as_bucket_view.
  std::unordered_set<std::string> fresh;  // Without `sync_at_start`, these are synced all the same.
  int stage = 0;                          // Of ZeRO.
  bool strict = false;
  bool find_nonfinite = false;
  bool lazy_buckets = false;  // A bucket's memory then lasts only as long as its gradients.
  bool can_undo = false;      // Its group sets this. See [Note: regrouping].
};

// How a wrapper's gradients travel, where that is not as they are.
struct Route {
  std::optional<at::ScalarType> wire;  // For real, dense gradients.
  bool hooked = false;                 // See [Note: comm hooks].

  bool operator==(const Route&) const = default;
};

// Who takes part in a round inside `join()`. A rank that has joined gives zeros.
struct Attendance {
  std::optional<int> divisor;        // In place of the number of ranks.
  std::optional<int> buffer_source;  // Set if any rank has joined: one that has not.
};

// The gradients of `parameters`, each row-major, end to end. Or a sparse one as it is.
struct HookBucket {
  at::Tensor buffer;
  std::vector<at::Tensor> parameters;
};

// The Python side of a wrapper. It is called a few times a round, and never for a gradient.
class Owner {
 public:
  virtual ~Owner() = default;

  // The module's tensors, or nothing if they are those of the last call.
  virtual std::optional<Listing> scan() = 0;

  // Gives a lazy tensor the shape that another rank has found for it.
  virtual void materialize(const std::string& name, const std::vector<int64_t>& shape) = 0;

  // Sets every `.grad` to None, also those that the reducer leaves alone.
  virtual void clear_gradients() = 0;

  // Runs the user's comm hook. Each result has its bucket's type, size and device, and is flat and
  // contiguous unless the bucket was sparse.
  virtual std::vector<at::Tensor> run_hook(std::vector<HookBucket> buckets,
                                           bool layout_changed) = 0;

  // Makes what `.grad` holds for a gradient that is sharded, once. See [Note: stand-ins].
  virtual at::Tensor make_stand_in(const at::Tensor& parameter, std::shared_ptr<Shard> shard) = 0;

  // The reason, and what to do about it.
  virtual std::string why_no_kernels(c10::Device device) = 0;

  // All ranks call this together, when the group is idle again.
  enum class Event { values_synced, round_completed, round_voided };
  virtual void notify(Event event, bool roster_changed,
                      const std::vector<std::string>& warnings) = 0;
};

}  // namespace bucketred
