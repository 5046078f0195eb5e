#pragma once

#include "comm/communicator.h"
#include "comm/sliced_bucket.h"
#include "core/worker.h"

// Collectives on Gloo, made of sends and receives between pairs of ranks. Gloo's own reduce-scatter
// moves twice the bytes, its all-gather copies the result twice, and none of its collectives can be
// aborted: see [Note: ending Gloo's waits]. One thread at a time may launch.
namespace bucketred::pairwise {

// Sends `to(rank)` to each other rank and receives `from(rank)`, leaving out undefined and empty
// tensors. They are flat, in any memory of the CPU's. The rest of this file is built on it.
using Messages = c10::function_ref<std::vector<at::Tensor>(int rank)>;
Work all_to_all(Communicator& communicator, Messages to, Messages from, int tag = 0);

// A long run travels from where it lies, as a message of its own. Only short ones are staged.
Work reduce_scatter(Communicator& communicator, Transport& transport, ReduceScatterBucket& bucket);
Work all_gather(Communicator& communicator, SlicedBucket bucket);

// Each rank adds up one share, and sends it to all. All ranks must give the same scale. The sums
// run in the order of their launch, on a thread of their own.
class AllReduce {
 public:
  explicit AllReduce(std::shared_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  Work launch(const at::Tensor& flat, const SumOptions& options);

 private:
  const std::shared_ptr<Communicator> communicator_;
  at::Tensor receive_buffer_;
  Worker worker_;  // Last, so that it ends first.
};

}  // namespace bucketred::pairwise
