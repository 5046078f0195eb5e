// The handle of an asynchronous collective, with the rules of torch's WorkNCCL.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "c10d/communicator.h"
#include "card/streams.h"

namespace simulated_card {

class Work final : public c10d::Work {
 public:
  struct Terms {
    bool blocks;  // TORCH_NCCL_BLOCKING_WAIT, under which there is no watchdog.
    bool is_barrier;
    std::chrono::milliseconds timeout;
  };

  // It keeps `stash` from the allocator until a stream has waited.
  Work(std::shared_ptr<Communicator> communicator, Clock end, std::vector<at::Tensor> stash,
       std::vector<at::Tensor> outputs, Terms terms);
  ~Work() override;

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override { communicator_->abort(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  void note_error(const std::string& text);
  void poll_until(std::chrono::milliseconds timeout);

  const std::shared_ptr<Communicator> communicator_;
  const Terms terms_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  Event end_;
  std::vector<at::Tensor> stash_;
  const std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace simulated_card
