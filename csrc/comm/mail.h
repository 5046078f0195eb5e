#pragma once

#include "comm/transport.h"

namespace bucketred {

// Messages between two ranks, which match by their order within a tag. They are flat tensors of the
// CPU's. Any thread may use it, and a failure is a PeerLost.
class Mail {
 public:
  virtual ~Mail() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual std::unique_ptr<Work> send(const at::Tensor& message, int target, int tag) = 0;
  virtual std::unique_ptr<Work> receive(const at::Tensor& message, int source, int tag) = 0;

  // Waits for as long as it takes, and returns the sender.
  virtual int receive_from_any(const at::Tensor& message, int tag) = 0;
};

}  // namespace bucketred
