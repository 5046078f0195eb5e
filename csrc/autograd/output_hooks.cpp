#include "autograd/output_hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <ranges>

namespace bucketred::autograd {

struct OutputHooks::Hook final : torch::autograd::FunctionPreHook {
  Hook(std::shared_ptr<OutputHooks> owner, Node* node)
      : outputs(std::move(owner)), forward(outputs->no_sync ? Forward::local : Forward::synced) {
    const std::lock_guard lock(outputs->mutex_);
    outputs->live_.try_emplace(this, node, forward);
    outputs->local_ += forward == Forward::local;
  }

  ~Hook() override {
    const std::lock_guard lock(outputs->mutex_);
    outputs->live_.erase(this);
    outputs->local_ -= forward == Forward::local;
  }

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    outputs->listener_(forward);
    return grads;
  }

  std::shared_ptr<OutputHooks> outputs;
  Forward forward;
};

void OutputHooks::add(const at::Tensor& output) {
  const auto hook = [&](Node* node) {
    if (node) node->add_pre_hook(std::make_unique<Hook>(shared_from_this(), node));
  };
  if (output.is_leaf() && output.requires_grad()) {
    // A constant loss, say. It has no node yet, and may be returned by every forward.
    auto& hooks = torch::autograd::impl::hooks(output);
    std::erase_if(hooks, [&](const auto& other) {
      const auto* ours = dynamic_cast<const Hook*>(other.get());
      return ours && ours->outputs.get() == this;
    });
    hooks.push_back(std::make_unique<Hook>(shared_from_this(), nullptr));
    return;
  }
  hook(output.grad_fn().get());
  // Changing a view in place takes its node out of the graph, but not that of its base.
  if (output.is_view()) hook(output._base().grad_fn().get());
}

bool OutputHooks::any_local() const {
  const std::lock_guard lock(mutex_);
  return local_ > 0;
}

std::optional<OutputHooks::Forward> OutputHooks::find(const Task& task) const {
  const std::lock_guard lock(mutex_);
  std::optional<Forward> found;
  for (const auto& [node, forward] : live_ | std::views::values) {
    if (!node || !task.will_run(node)) continue;
    found = forward;
    if (found == Forward::synced) break;
  }
  return found;
}

}  // namespace bucketred::autograd
