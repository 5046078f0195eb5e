#include "autograd/grad_hook.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "autograd/compat.h"
#include "core/prefetch.h"

namespace bucketred::autograd {

using torch::autograd::variable_list;
namespace impl = torch::autograd::impl;

struct GradHook::State {
  at::Tensor parameter;
  bool claims;
  std::weak_ptr<Listener> listener;
  std::atomic<bool> active = true;
  std::atomic<bool> calls_before = false;
  torch::autograd::Edge held = {};  // The accumulator, while the tensor's hook is cleared.
};

namespace {

struct Cleared {
  std::mutex mutex;
  std::vector<std::shared_ptr<GradHook::State>> grad_hooks;
  void (*ask_for_repair)() = nullptr;
};

// Never destroyed: its tensors must not be freed after the interpreter.
Cleared& cleared = *new Cleared;

struct AfterAccumulate final : torch::autograd::FunctionPostHook {
  explicit AfterAccumulate(std::shared_ptr<GradHook::State> state) : state(std::move(state)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    // The listener may drop its last other reference, and with it the gradient hook.
    const std::shared_ptr<GradHook::Listener> listener = state->listener.lock();
    if (listener && !inputs.empty()) listener->after_accumulate(inputs.front());
    return outputs;
  }

  std::shared_ptr<GradHook::State> state;
};

// Unlike a hook of the tensor, it runs only if the accumulator does, and after the user's hooks.
struct BeforeAccumulate final : torch::autograd::FunctionPreHook {
  explicit BeforeAccumulate(std::shared_ptr<GradHook::State> state) : state(std::move(state)) {}

  variable_list operator()(const variable_list& gradients) override {
    if (const auto listener = state->listener.lock()) listener->before_accumulate();
    return gradients;
  }

  std::shared_ptr<GradHook::State> state;
};

// Null unless `hook` is a Hook.
template <typename Hook>
constexpr auto state_of = [](const auto& hook) -> const GradHook::State* {
  const auto* ours = dynamic_cast<const Hook*>(hook.get());
  return ours ? ours->state.get() : nullptr;
};

// An accumulator outlives a step if the user keeps the loss, so it may have the hooks already.
void hook_accumulator(Node& accumulator, const std::shared_ptr<GradHook::State>& state) {
  if (!std::ranges::count(accumulator.post_hooks(), state.get(), state_of<AfterAccumulate>)) {
    accumulator.add_post_hook(std::make_unique<AfterAccumulate>(state));
  }
  if (state->calls_before &&
      !std::ranges::count(accumulator.pre_hooks(), state.get(), state_of<BeforeAccumulate>)) {
    accumulator.add_pre_hook(std::make_unique<BeforeAccumulate>(state));
  }
}

struct TensorPreHook final : torch::autograd::FunctionPreHook {
  explicit TensorPreHook(std::shared_ptr<GradHook::State> state) : state(std::move(state)) {}

  ~TensorPreHook() override {
    if (!state->active) return;
    if (state->parameter.requires_grad() && state->parameter.is_leaf()) {
      state->held = impl::gradient_edge(state->parameter);
      hook_accumulator(*state->held.function, state);
    }
    const std::lock_guard lock(cleared.mutex);
    cleared.grad_hooks.push_back(state);
    if (cleared.grad_hooks.size() == 1 && cleared.ask_for_repair) cleared.ask_for_repair();
  }

  // This also runs for torch.autograd.grad, which then skips the accumulator and its post hooks.
  variable_list operator()(const variable_list& gradients) override {
    if (Node* accumulator = current_node()) hook_accumulator(*accumulator, state);
    return gradients;
  }

  std::shared_ptr<GradHook::State> state;
};

// Not `impl::add_hook`, which insists on being the first.
void hook_tensor(const std::shared_ptr<GradHook::State>& state) {
  impl::materialize_autograd_meta(state->parameter);
  impl::hooks(state->parameter).push_back(std::make_unique<TensorPreHook>(state));
}

}  // namespace

GradHook::GradHook(at::Tensor parameter, bool claims, std::weak_ptr<Listener> listener)
    : state_(std::make_shared<State>(std::move(parameter), claims, std::move(listener))) {
  hook_tensor(state_);
  meta_ = impl::get_autograd_meta(state_->parameter);
  hook_ = impl::hooks(state_->parameter).back().get();
}

// The post hooks stay on their accumulators, inactive: one of them may be running right now.
GradHook::~GradHook() {
  state_->active = false;
  std::erase_if(impl::hooks(state_->parameter),
                [&](const auto& hook) { return state_of<TensorPreHook>(hook) == state_.get(); });
  state_->held = {};
  state_->parameter.reset();
}

void GradHook::enable_before_accumulate() { state_->calls_before = true; }

void GradHook::repair_all() {
  std::unique_lock lock(cleared.mutex);
  const auto grad_hooks = std::exchange(cleared.grad_hooks, {});
  lock.unlock();
  for (const auto& state : grad_hooks) {
    if (!state->active) continue;
    hook_tensor(state);
    state->held = {};
  }
}

void GradHook::on_cleared(void (*ask_for_repair)()) { cleared.ask_for_repair = ask_for_repair; }

void GradHook::prefetch_autograd() const { prefetch(meta_, sizeof(torch::autograd::AutogradMeta)); }

void GradHook::prefetch_hook() const {
  prefetch(state_.get(), sizeof(State));
  prefetch(hook_);
}

bool GradHook::is_shared(const at::Tensor& parameter) const {
  const auto claims_too = [&](const State* other) {
    return other && other != state_.get() && other->claims;
  };
  const auto& hooks = impl::hooks(parameter);
  return hooks.size() > 1 && std::ranges::any_of(hooks, claims_too, state_of<TensorPreHook>);
}

}  // namespace bucketred::autograd
