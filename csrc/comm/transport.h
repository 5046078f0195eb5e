#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "core/control_channel.h"

namespace bucketred {

// A collective in flight. Until `wait` returns, nobody may read or write its tensors.
class Work {
 public:
  virtual ~Work() = default;

  // On a CPU it blocks. On a device it may only make the current stream wait.
  virtual void wait() = 0;
};

struct CompletedWork final : Work {
  void wait() override {}
};

// A run of a flat tensor's elements.
struct Extent {
  int64_t offset;
  int64_t numel;
};

// How a rank's tensor enters a sum, where that is not as it is.
struct Term {
  double scale = 1;

  // These count as zeros, whatever they hold. What is blank on all ranks may stay as it is.
  std::vector<Extent> blanks;

  // If defined, the term is read from here, and the tensor only receives the sum. It is like the
  // tensor, and stays as it is but for its blanks.
  at::Tensor source = {};
};

// What is left of a transport that has gone. It takes long to free, which any thread may do.
class Remains {
 public:
  virtual ~Remains() = default;

  // Whether some other process, such as a frozen one, may still finish a collective in its memory.
  virtual bool can_be_written() const = 0;
};

// For each rank, flat tensors in any memory of the CPU's.
using Messages = std::vector<std::vector<at::Tensor>>;

// How the ranks of a group reach each other. Collectives match by the order of their launch. On a
// device, they start after the work that is on the current stream. A failure is a PeerLost.
//
// One thread at a time may use the channel, and one may launch. Any thread may allocate, or wait
// for a flight.
class Transport {
 public:
  virtual ~Transport() = default;

  // Independent of the collectives below: it may be used while any number of them are in flight.
  virtual ControlChannel& channel() = 0;

  // This rank will finish nothing more. Ends its waits, and tells the others.
  virtual void hang_up() {}

  // Null if nothing outlasts the transport.
  virtual std::shared_ptr<Remains> remains() { return nullptr; }

  // Whether no other process can write any more to memory from the transports before this one.
  virtual bool is_past_quiet() const { return false; }

  // Uninitialised memory that collectives can use as it is, aligned to at least kAlignment.
  virtual at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) = 0;

  // Whether collectives can use this flat tensor too, wherever it came from.
  virtual bool can_use(const at::Tensor&) const { return true; }

  // Whether `sum` on this device takes a Term. It then costs nothing, and spares a pass.
  virtual bool takes_terms(c10::Device) const { return false; }

  // Whether collectives on this device run one at a time with those of other communicators, as
  // NCCL's may. Ranks must then launch all of them, ours and the user's, in one order.
  virtual bool is_ordered(c10::Device device) = 0;

  // These take flat tensors from `allocate`. `all` has an equal share for each rank, of the size of
  // `mine`, which may be this rank's share. `scatter` leaves the sum of that share in `mine`.
  virtual std::unique_ptr<Work> sum(const at::Tensor& tensor, const Term& term = {}) = 0;
  virtual std::unique_ptr<Work> scatter(const at::Tensor& all, const at::Tensor& mine) = 0;
  virtual std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int source) = 0;
  virtual std::unique_ptr<Work> gather(const at::Tensor& mine, const at::Tensor& all) = 0;

  // A CPU has ways between ranks that spare the copies into and out of a bucket.
  enum class Reach { collectives, pairs, views };
  virtual Reach reach(c10::Device) { return Reach::collectives; }

  // With pairs: a collective in which each rank sends to each other what that one receives from it.
  virtual std::unique_ptr<Work> exchange(const Messages& /*sent*/, const Messages& /*received*/) {
    TORCH_CHECK(false, "This transport does not go in pairs.");
  }

  // With views: waits for all ranks, and returns the tensor that each has passed, from `allocate`.
  // This is a use of the channel, and they may be read until this rank's next.
  virtual std::vector<at::Tensor> show(const at::Tensor&) {
    TORCH_CHECK(false, "This transport has no views.");
  }

  int rank() { return channel().rank(); }
  int size() { return channel().size(); }
};

}  // namespace bucketred
