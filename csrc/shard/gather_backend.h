#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>

#include "core/error.h"
#include "shard/spares.h"
#include "shard/unit.h"

namespace bucketred {

[[noreturn]] inline void refuse_outsider() {
  throw Error(Error::Kind::usage,
              "This process is a fork of a rank, or is exiting, and cannot gather sharded weights. "
              "Give it a copy: copy.deepcopy(model.module) is whole.");
}

// A unit on its way to this rank. Destroying it waits for whatever may still write to its memory.
class Delivery {
 public:
  virtual ~Delivery() = default;

  // The whole unit, ready on the current stream. Call it once.
  virtual at::Tensor land() = 0;
};

// How a rank comes by the other ranks' shares of a model. It owns this rank's.
//
// [Note: the fence]
// A rank may read another's shares at any moment, so nothing says which step they are of. Instead,
// shares are written only inside a collective call, between two meetings of all ranks. Before the
// first, each rank lands what it has ordered and drops what it has gathered.
class GatherBackend {
 public:
  virtual ~GatherBackend() = default;

  virtual const Units& units() const = 0;

  // The rest is called from inside this, by one thread at a time.
  virtual void run_locked(c10::function_ref<void()> action) {
    const std::lock_guard lock(mutex_);
    action();
  }

  // How much is worth ordering before it is needed: nothing, a cap's worth, or one unit more.
  enum class Lead { none, cap, beyond_cap };
  virtual Lead lead() const = 0;

  // Whether shares are read by a thread that does not wait for the stream that wrote them.
  virtual bool reads_off_stream() const { return true; }

  virtual std::unique_ptr<Delivery> order(size_t unit) = 0;

  // The unit is about to be read, whether it is here or not. This follows the orders.
  virtual void pass(size_t /*unit*/) {}

  Spares& spares() { return spares_; }

 private:
  std::mutex mutex_;
  Spares spares_;
};

}  // namespace bucketred
