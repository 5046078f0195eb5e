// What the reducer asks of Python. The bindings implement it, and take the GIL for each call.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/error.h"

namespace bucketred {

struct NamedTensor {
  std::string name;
  Role role;
  at::Tensor tensor;  // May be undefined for `Role::sharded`.
  bool lazy;
  bool expects_sparse;      // Its module says that its gradient will be sparse.
  bool is_wrapper = false;  // Its values are in other tensors, which are listed as caches.
};

struct Listing {
  std::vector<NamedTensor> entries;  // Parameters first.
  bool communicates;  // The module's backward runs collectives: SyncBatchNorm, DTensor, FSDP.
};

// For one wrapped module. Called under the group's lock, a few times a round, never for a gradient.
class ModuleCallbacks {
 public:
  virtual ~ModuleCallbacks() = default;

  // The module's tensors, or nothing if they are those of the last call.
  virtual std::optional<Listing> scan() = 0;

  // Gives a lazy tensor the shape that another rank has found for it.
  virtual void materialize(const std::string& name, const std::vector<int64_t>& shape) = 0;

  // The slices that inner wrappers keep on this rank, as plain tensors. Ranks that hold the same
  // slice give it the same name. Call it outside forward and backward.
  virtual std::vector<NamedTensor> list_slices() = 0;

  // For slices of the last list. Undefined where there is none. It may run the user's collectives.
  virtual std::vector<at::Tensor> slice_gradients(const std::vector<std::string>& names) = 0;
  virtual void set_slice_gradients(const std::map<std::string, at::Tensor>& by_name) = 0;

  // Sets every `.grad` to None, also those that the reducer leaves alone.
  virtual void clear_gradients() = 0;

  // All ranks call this together, when the group is idle again.
  enum class Event { values_synced, round_completed, round_voided };
  virtual void notify(Event event, bool roster_changed,
                      const std::vector<std::string>& warnings) = 0;
};

// For the process as a whole. Any thread may call these.
class ProcessCallbacks {
 public:
  // Counters of the user's collectives: on ordered communicators, and on any.
  virtual uint64_t count_foreign_ordered() = 0;
  virtual uint64_t count_foreign_any() = 0;

  // Whether the current stream is being captured in a CUDA graph.
  virtual bool is_capturing() = 0;

  // Where a send or a receive on the process group of this name stands in `batch_isend_irecv`.
  enum class InBatch { no, first, later };
  virtual InBatch place_in_batch(const std::string& group) = 0;

  // Why the device has no fused kernels, and what to do about it.
  virtual std::string why_no_kernels(c10::Device device) = 0;

  // Runs `action` with the GIL released, if this thread holds it.
  virtual void without_gil(c10::function_ref<void()> action) = 0;

  // Throws `error` in a form that autograd's engine hands to the user with its class intact.
  [[noreturn]] virtual void raise(const Error& error) = 0;

  // The one being handled, for any thread to throw again. When a tensor's class raises, torch
  // throws an empty one and leaves Python's set on this thread, where it fails the next callback.
  virtual std::exception_ptr take_exception() = 0;

 protected:
  ~ProcessCallbacks() = default;
};

}  // namespace bucketred
