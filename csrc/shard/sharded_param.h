#pragma once

#include "shard/unshard_cache.h"

namespace bucketred {

// [Note: sharded tensors]
// A sharded parameter keeps its shape, type and device, and has a storage with no memory, which its
// views share. An operation that needs their values is given the same view of the gathered unit,
// beneath autograd, by the Python class ShardedTensor.
//
// So autograd saves only sharded tensors, and backward gathers as forward does: whenever an
// operation asks. No hook has to foresee which module reads which weight, or how often. Native code
// that takes a sharded tensor's address gets an error.
//
// This is what such a storage owns in place of memory. Only Python writes to it, under the GIL.
struct ShardedStorage {
  std::string name;
  at::ScalarType type;
  bool is_uninitialized = true;

  std::shared_ptr<UnshardCache> unshard_cache = nullptr;  // Null until one has its slices.
  size_t unit = 0, member = 0;

  at::Tensor origin = {};  // For a cast, which has no cache: the tensor that it is a cast of.

  const ShardSpec& cut() const { return unshard_cache->units()[unit].cuts[member]; }

  // These count elements of `type`, also in a unit that is cut in bytes.
  int64_t numel() const { return elements(cut().numel); }
  int64_t start() const { return elements(cut().start(unshard_cache->units()[unit].rank)); }
  at::Tensor slice() const {
    const at::Tensor own = unshard_cache->units()[unit].slice_of(member);
    return own.scalar_type() == type ? own : own.view(type);
  }
  int64_t elements(int64_t of_unit) const {
    const auto width = static_cast<int64_t>(c10::elementSize(type));
    return of_unit * unshard_cache->units()[unit].width() / width;
  }
};

// Null unless the tensor is sharded.
std::shared_ptr<ShardedStorage> sharded_storage(const at::Tensor& tensor);

// Null unless it is the whole of a sharded parameter whose slices are in an UnshardCache.
std::shared_ptr<ShardedStorage> sharded_param_storage(const at::Tensor& tensor);

at::Tensor make_sharded_tensor(std::string name, at::IntArrayRef sizes, at::ScalarType type,
                               c10::Device device);

// Autocast keeps its casts, and autograd saves them. A sharded one is cast whenever it is read. The
// origin must be dense.
at::Tensor make_sharded_cast(const at::Tensor& origin, at::ScalarType type);

// The values of a sharded tensor, in memory that must not be written.
at::Tensor gather(const at::Tensor& sharded);

}  // namespace bucketred
