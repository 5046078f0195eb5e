#pragma once

#include <c10/util/Exception.h>

#include <exception>

#include "core/control_channel.h"

namespace bucketred {

// Keeps the ranks in step when one runs out of memory where no ledger is left to say so. They
// allocate for a collective, agree that all have succeeded, and only then launch it. It is used
// under the group's lock, or by one thread.
class MemoryCheck {
 public:
  // Runs `action`, which must not communicate, unless an allocation is known to have failed.
  template <typename Action>
  void attempt(const Action& action) {
    try {
      if (!error_ && !has_failed()) action();
    } catch (const c10::OutOfMemoryError&) {
      error_ = std::current_exception();
    }
  }

  // Whether every attempt of every rank has succeeded. Collective, until it has returned false.
  bool agree(ControlChannel& channel);

  // The same on all ranks.
  bool has_failed() const { return !cause_.empty(); }

  // After a failure, throws a StepAborted that ends with `consequence`, on all ranks.
  void check(const char* consequence) const;

 private:
  std::exception_ptr error_;
  std::string cause_;
};

}  // namespace bucketred
