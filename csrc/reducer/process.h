#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "core/error.h"

namespace bucketred {

// What a group needs from the process around it.
class Process {
 public:
  virtual ~Process() = default;

  // Numbers that move whenever a collective is launched on a communicator of the user's: an ordered
  // one, and any.
  virtual uint64_t foreign_collectives() = 0;
  virtual uint64_t all_collectives() = 0;

  // Whether the current stream is being captured in a CUDA graph.
  virtual bool is_capturing() = 0;

  // Where a send or a receive on the process group of this name stands in `batch_isend_irecv`.
  enum class InBatch { no, first, later };
  virtual InBatch place_in_batch(const std::string& group) = 0;

  // Runs `action` with the GIL released, if this thread holds it.
  virtual void without_gil(c10::function_ref<void()> action) = 0;

  // Throws `error` in a form that autograd's engine hands to the user with its class intact.
  [[noreturn]] virtual void raise(const Error& error) = 0;
};

}  // namespace bucketred
