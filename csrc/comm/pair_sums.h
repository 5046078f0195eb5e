#pragma once

#include "comm/communicator.h"
#include "core/worker.h"

namespace bucketred {

// All-reduce on Gloo from transfers between two ranks, which unlike its collectives can always be
// ended: see [Note: ending Gloo's waits]. Each rank adds up one share, and sends it to all. All
// ranks must give the same scale.
//
// One thread at a time may launch. The sums run in that order on a thread of their own.
class PairSums {
 public:
  explicit PairSums(std::shared_ptr<Communicator> wire) : wire_(std::move(wire)) {}

  std::unique_ptr<Work> launch(const at::Tensor& flat, const Term& term);

 private:
  const std::shared_ptr<Communicator> wire_;
  at::Tensor inbox_;
  Worker worker_;  // Last, so that it ends first.
};

}  // namespace bucketred
