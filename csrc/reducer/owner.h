#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/plan.h"

namespace bucketred {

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
  bool sync_at_start;
  bool protect_kept_gradients;  // False for gradient_as_bucket_view.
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

  // All ranks call this together, after a round that changed the roster or has sharded parameters.
  virtual void finish_round(bool roster_changed, const std::vector<std::string>& warnings) = 0;
};

}  // namespace bucketred
