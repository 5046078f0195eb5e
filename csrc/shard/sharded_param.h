#pragma once

#include "shard/unshard_cache.h"

namespace bucketred {

// [Note: hollow tensors]
// A sharded parameter keeps its shape, type and device, and has a storage with no memory: it is
// *hollow*, and so are its views. An operation that needs their values is given the same view of
// the gathered unit, beneath autograd, by python/bucketred/_unshard_cache/hollow.py.
//
// So autograd saves only hollow tensors, and backward gathers as forward does: whenever an
// operation asks. No hook has to foresee which module reads which weight, or how often. Native code
// that takes a hollow tensor's address gets an error.
struct Home {
  std::string name;
  at::ScalarType type;
  bool is_blank = true;  // It has no values yet.

  std::shared_ptr<UnshardCache> unshard_cache = nullptr;  // Null until it has moved in.
  size_t unit = 0, member = 0;

  at::Tensor origin = {};  // In place of an unshard cache: the hollow tensor that it is a cast of.

  const ShardSpec& cut() const { return unshard_cache->units()[unit].cuts[member]; }
  at::Tensor slice() const { return unshard_cache->units()[unit].slice_of(member); }
};

// Null unless the tensor is hollow.
std::shared_ptr<Home> home_of(const at::Tensor& tensor);

// The same, if it is the whole of a parameter that has moved in.
std::shared_ptr<Home> home_of_parameter(const at::Tensor& tensor);

at::Tensor make_hollow(std::string name, at::IntArrayRef sizes, at::ScalarType type,
                       c10::Device device);

// Autocast keeps its casts, and autograd saves them. A hollow one is cast whenever it is read. The
// origin must be dense.
at::Tensor make_hollow_cast(const at::Tensor& origin, at::ScalarType type);

// The values of a hollow tensor, in memory that must not be written.
at::Tensor gather(const at::Tensor& hollow);

}  // namespace bucketred
