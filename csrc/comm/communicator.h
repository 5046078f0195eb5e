#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/aborter.h"
#include "comm/work.h"

namespace bucketred {

// One of torch's communicators, with waits that an abort signal can end. Any thread may use it.
//
// [Note: ending Gloo's waits]
// Gloo's `abort()` wakes nobody. But a transfer that times out closes all sockets of its group, and
// fails what is pending there, so `sever` lets one time out. That misses a transfer that is halfway
// through. One between two ranks can be aborted. A collective cannot, and keeps its thread until
// the process group's timeout, so its waiter leaves it behind.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  using TorchWork = c10::intrusive_ptr<c10d::Work>;

  enum class Purpose {
    rounds,          // A failure ends the group for all ranks.
    point_to_point,  // A failure concerns only its caller. It holds nothing of Python's.
  };

  // A group on NCCL comes with its aborter.
  Communicator(c10::intrusive_ptr<c10d::ProcessGroup> group,
               std::shared_ptr<AbortSignal> abort_signal, Purpose purpose,
               std::shared_ptr<Aborter> aborter = nullptr);

  int rank() const { return rank_; }
  int size() const { return size_; }

  Work launch(c10::function_ref<TorchWork(c10d::ProcessGroup&)> collective, bool has_future = true);

  // On Gloo, for flat tensors of the CPU's. Between two ranks, messages of one tag keep their
  // order.
  Work send(const at::Tensor& message, int target, int tag);
  Work receive(const at::Tensor& message, int source, int tag);

  // Waits for as long as it takes, and returns the sender.
  int receive_from_any(const at::Tensor& message, int tag);

 private:
  struct Collective;

  void await_future(c10d::Work& work);
  Work transfer(TorchWork work);

  template <typename Action>
  auto call(const Action& action);

  c10::intrusive_ptr<c10d::ProcessGroup> group_;  // Null for `point_to_point`.
  c10::intrusive_ptr<c10d::Backend> gloo_;
  const std::shared_ptr<AbortSignal> abort_signal_;
  const std::shared_ptr<Aborter> aborter_;
  const Purpose purpose_;
  const int rank_, size_;
  std::optional<AbortSignal::Hook> hook_;
};

// Closes the sockets of the group's Gloo back end, and does nothing to its others.
void sever(c10d::ProcessGroup& group);

}  // namespace bucketred
