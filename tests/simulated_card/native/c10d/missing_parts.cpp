#include "c10d/missing_parts.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "aten/tensors.h"
#include "c10d/gloo_headers.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

using GlooWork = c10d::ProcessGroupGloo::AsyncWork;

// Like Gloo's other collectives on a card, it goes through pinned memory, on a stream of its own.
class GlooAllReduce final : public GlooWork {
 public:
  GlooAllReduce(std::shared_ptr<gloo::Context> context, std::vector<at::Tensor>& tensors,
                c10d::ReduceOp op, uint32_t tag, uint64_t number, std::chrono::milliseconds timeout)
      : GlooWork(context, {tensors}, c10d::OpType::ALLREDUCE, number, timeout),
        tensors_(tensors),
        stream_(stream_from_pool(tensors.at(0).get_device(), StreamPool::high_priority)) {
    TORCH_CHECK(!tensors[0].is_sparse(), "The simulated card has no sparse all-reduce over Gloo.");
    const InsideCard inside;
    order_after(stream_, record(current_stream(stream_.card)));
    const c10::StreamGuard guard(to_torch(stream_));
    for (const at::Tensor& each : tensors_) {
      each.record_stream(to_torch(stream_));
      pinned_.push_back(each.to(c10::kCPU, each.scalar_type(), /*non_blocking=*/true));
    }
    reached_ = record(stream_);
    on_cpu_ = c10d::GlooAllreduceRegistry()->Create(c10::kCPU, context, pinned_, op, tag, number,
                                                    timeout);
  }

  void run() override {
    const InsideCard inside;
    host_waits(reached_, "Gloo", /*is_avoidable=*/false);
    on_cpu_->run();
    const c10::StreamGuard guard(to_torch(stream_));
    for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].copy_(pinned_[i], true);
    reached_ = record(stream_);
  }

  void synchronize() override { order_after(current_stream(stream_.card), reached_); }
  const std::vector<at::Tensor> getInputTensors() override { return tensors_; }
  const std::vector<at::Tensor> getOutputTensors() override { return tensors_; }

 private:
  const std::vector<at::Tensor> tensors_;
  const Stream stream_;
  std::vector<at::Tensor> pinned_;
  Clock reached_;
  c10::intrusive_ptr<GlooWork> on_cpu_;
};

}  // namespace

void install_gloo_all_reduce() {
  c10d::GlooAllreduceRegistry()->Register(
      c10::kCUDA, [](auto context, std::vector<at::Tensor>& tensors, auto... rest) {
        return c10::make_intrusive<GlooAllReduce>(context, tensors, rest...);
      });
}

// Stock DDP wants one for its device's type. The CPU's will do, since kernels run at once.
void install_reducer_timer() {
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device) {
    return c10d::TimerRegistry()->Create(c10::kCPU, c10::Device(c10::kCPU));
  });
}

}  // namespace simulated_card
