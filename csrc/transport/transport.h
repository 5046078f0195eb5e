#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "core/channel.h"

namespace bucketred {

// A collective in flight. Until `wait` returns, nobody may read or write its tensors.
class Flight {
 public:
  virtual ~Flight() = default;

  // On a CPU it blocks. On a device it may only make the current stream wait.
  virtual void wait() = 0;
};

// How the ranks of a group reach each other. Collectives match by the order of their launch. On a
// device, they start after the work that is on the current stream. A failure is a PeerLost.
//
// Its group calls it under its lock, from whichever thread runs the round.
class Transport {
 public:
  virtual ~Transport() = default;

  // Independent of the collectives below: it may be used while any number of them are in flight.
  virtual Channel& channel() = 0;

  // Uninitialised memory that collectives can use as it is, aligned to at least kAlignment.
  virtual at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) = 0;

  // Whether collectives on this device run one at a time with those of other communicators, as
  // NCCL's may. Ranks must then launch all of them, ours and the user's, in one order.
  virtual bool is_ordered(c10::Device device) = 0;

  // Whether this process has communicators of another transport too.
  virtual bool has_company() const = 0;

  // These take flat tensors from `allocate`.
  virtual std::unique_ptr<Flight> sum(const at::Tensor& tensor) = 0;
  virtual std::unique_ptr<Flight> broadcast(const at::Tensor& tensor, int source) = 0;
  virtual std::unique_ptr<Flight> gather(const at::Tensor& mine, const at::Tensor& all) = 0;

  int rank() { return channel().rank(); }
  int size() { return channel().size(); }
};

}  // namespace bucketred
