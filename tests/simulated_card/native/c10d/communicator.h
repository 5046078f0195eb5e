// One NCCL communicator, from its bootstrap to its abort or destruction.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "card/fabric.h"

namespace simulated_card {

// What a call sends to one rank and receives from it. Either tensor may be undefined.
struct Transfer {
  enum class Kind { collective, send, receive };

  Kind kind;
  int peer;
  at::Tensor sent;
  at::Tensor received;
  std::optional<c10d::ReduceOp> reduction = {};  // Into `received`, over all ranks in turn.
};

struct Call {
  std::string name;
  std::string arguments;  // Those that all ranks must agree on.
  std::vector<Transfer> transfers;
};

// While this is set, an abort ends the communicator's kernels but does not return.
void hold_aborts(bool holds);

// Any thread may abort it. One at a time does the rest.
class Communicator {
 public:
  Communicator(std::string group, int card, int rank, int size);

  // Blocks until all ranks have come. As in torch, only rank 0 writes to the store.
  void connect(c10d::Store& store, const std::string& key, Seconds timeout);
  bool is_connecting() const { return is_connecting_; }

  // Launches the calls as one kernel, and returns the stream's clock after it.
  Clock launch(const std::vector<Call>& calls, Stream stream, std::optional<Seconds> watchdog);

  // `end_kernels` is the part of an abort that cannot block.
  void abort();
  void end_kernels();
  void destroy();

  // Why it cannot be used, or nothing. After `destroy`, asking is itself reported.
  std::string error(const char* use) const;

  Stream own_stream() const { return own_stream_; }

 private:
  enum class State { open, aborted, destroyed };

  Message await(const char* channel, Seconds timeout);
  void await_kernels();
  Exchange exchange_for(const Call& call, const Transfer& transfer) const;
  bool connects_algorithm(const std::vector<Call>& calls);

  const std::string group_;
  const int rank_;
  const int size_;
  const Stream own_stream_;
  Fabric& fabric_;
  std::atomic<bool> is_connecting_ = true;
  std::atomic<bool> is_abandoned_ = false;  // An abort has come, at whatever time.
  std::atomic<State> state_ = State::open;
  std::string id_;
  std::vector<std::string> peers_;
  std::set<std::string> connected_algorithms_;
  Clock last_kernel_;  // Guarded by `lock_cards()`.
};

}  // namespace simulated_card
