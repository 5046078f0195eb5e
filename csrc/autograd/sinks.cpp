#include "autograd/sinks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace bucketred::autograd {

class Sinks::Hook final : public torch::autograd::FunctionPreHook {
 public:
  Hook(std::shared_ptr<Sinks> sinks, Node* node)
      : sinks_(std::move(sinks)), forward_(sinks_->no_sync ? Forward::local : Forward::synced) {
    const std::lock_guard lock(sinks_->mutex_);
    sinks_->live_.try_emplace(this, node, forward_);
    sinks_->local_ += forward_ == Forward::local;
  }

  ~Hook() override {
    const std::lock_guard lock(sinks_->mutex_);
    sinks_->live_.erase(this);
    sinks_->local_ -= forward_ == Forward::local;
  }

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    sinks_->listener_(forward_);
    return grads;
  }

  bool belongs_to(const Sinks* sinks) const { return sinks == sinks_.get(); }

 private:
  std::shared_ptr<Sinks> sinks_;
  Forward forward_;
};

void Sinks::add(const at::Tensor& output) {
  const auto hook = [&](Node* node) {
    if (node) node->add_pre_hook(std::make_unique<Hook>(shared_from_this(), node));
  };
  if (output.is_leaf() && output.requires_grad()) {
    // A constant loss, say. It has no node yet, and may be returned by every forward.
    auto& hooks = torch::autograd::impl::hooks(output);
    std::erase_if(hooks, [&](const auto& other) {
      const auto* sink = dynamic_cast<const Hook*>(other.get());
      return sink && sink->belongs_to(this);
    });
    hooks.push_back(std::make_unique<Hook>(shared_from_this(), nullptr));
    return;
  }
  hook(output.grad_fn().get());
  // Changing a view in place takes its node out of the graph, but not that of its base.
  if (output.is_view()) hook(output._base().grad_fn().get());
}

bool Sinks::any_local() const {
  const std::lock_guard lock(mutex_);
  return local_ > 0;
}

std::optional<Sinks::Forward> Sinks::find(const Task& task) const {
  const std::lock_guard lock(mutex_);
  std::optional<Forward> found;
  for (const auto& [hook, sink] : live_) {
    if (!sink.first || !task.will_run(sink.first)) continue;
    found = sink.second;
    if (found == Forward::synced) break;
  }
  return found;
}

}  // namespace bucketred::autograd
