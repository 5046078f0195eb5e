// The scopes in which backward's nodes run. See [Note: scopes].
#include <list>

#include "autograd/compat.h"
#include "shard/interpreter.h"
#include "shard/scope.h"

namespace bucketred {
namespace {

// Keeps a call's units from its first custom node until backward has left that call, so that an
// outer module's are not gathered again for each node of the inner ones. Only one thread uses it,
// but its backward owns it, and after an error may die late. So it keeps memory and no pins: a read
// of what is pinned does not negotiate with the other ranks.
class HeldCalls {
 public:
  explicit HeldCalls(uint64_t task) : task(task) {}

  void drop_all_outside(const ModuleCall* call) {
    for_hooks.clear();
    held_.remove_if([&](const Held& held) { return !is_inside(call, held.call.get()); });
  }

  void resume(Scope& scope, std::shared_ptr<const ModuleCall> call) {
    std::vector<Pin> pins;
    for (const Held& held : held_) {
      for (const auto& [weak, storage, values] : held.tensors) {
        const at::Tensor tensor(weak.lock());
        if (sharded_storage(tensor) == storage) pins.emplace_back(tensor, values);
      }
    }
    scope.resume(call);
    for (; call && !std::ranges::count(held_, call, &Held::call); call = call->outer) {
      Held& held = held_.emplace_back(call);
      for (const WeakTensor& weak : call->tensors) {
        const at::Tensor tensor(weak.lock());
        if (!sharded_storage(tensor) || !Pin::is_pinned(tensor)) continue;
        held.tensors.push_back({weak, sharded_storage(tensor), gathered_values(tensor)});
      }
    }
  }

  const uint64_t task;
  std::vector<Pin> for_hooks;

 private:
  struct HeldTensor {
    WeakTensor tensor;
    std::shared_ptr<ShardedStorage> storage;
    GatheredValues values;
  };

  struct Held {
    std::shared_ptr<const ModuleCall> call;
    std::vector<HeldTensor> tensors = {};
  };

  static bool is_inside(const ModuleCall* call, const ModuleCall* outer) {
    return call && (call == outer || is_inside(call->outer.get(), outer));
  }

  std::list<Held> held_;
};

// One for each backward that this thread works for. Reentrant checkpoints nest them.
thread_local std::vector<std::weak_ptr<HeldCalls>> held_calls;

std::shared_ptr<HeldCalls> find_held_calls(bool makes_one) {
  std::erase_if(held_calls, [](const auto& weak) { return weak.expired(); });
  if (held_calls.empty() && !makes_one) return nullptr;
  const std::optional<autograd::Task> task = autograd::Task::current();
  if (!task) return nullptr;
  for (const auto& weak : held_calls) {
    if (auto held = weak.lock(); held && held->task == task->id()) return held;
  }
  if (!makes_one) return nullptr;
  const auto held = std::make_shared<HeldCalls>(task->id());
  autograd::Task::queue_callback([held] { held->drop_all_outside(nullptr); });
  held_calls.push_back(held);
  return held;
}

std::atomic<bool> is_any_wrapped = false;

class NodeScope final : public autograd::RunningNode {
 public:
  explicit NodeScope(Scope::Kind kind) : scope(kind) {}
  void finish() override { scope.close(); }

  Scope scope;
};

std::unique_ptr<autograd::RunningNode> begin_node(const autograd::NodeStart& node) {
  const std::shared_ptr<HeldCalls> held = find_held_calls(/*makes_one=*/false);
  std::shared_ptr<const ModuleCall> call;
  if (!node.is_torchs || held || is_any_wrapped) call = call_of_node(node.thread, node.number);
  if (held) held->drop_all_outside(call.get());
  if (node.is_torchs && !(call && call->is_wrapped)) {
    return std::make_unique<NodeScope>(Scope::Kind::torch_node);
  }
  auto running = std::make_unique<NodeScope>(Scope::Kind::custom_node);
  try {
    resume_in_backward(running->scope, std::move(call));
  } catch (const Error& error) {
    Interpreter::instance->raise(error);
  }
  return running;
}

}  // namespace

void resume_in_backward(Scope& scope, std::shared_ptr<const ModuleCall> call) {
  if (!call) return;
  const std::shared_ptr<HeldCalls> held = find_held_calls(/*makes_one=*/true);
  held ? held->resume(scope, std::move(call)) : scope.resume(std::move(call));
}

void pin_for_now(const at::Tensor& sharded) {
  if (!sharded_storage(sharded)) return;
  if (Scope::is_open()) {
    refuse_capture_of(sharded);
    Scope::keep(Pin(sharded));
  } else if (const auto held = find_held_calls(/*makes_one=*/true)) {
    held->for_hooks.emplace_back(sharded);
  }
}

void open_scopes_in_backward(bool is_wrapped) {
  if (is_wrapped) is_any_wrapped = true;
  static std::once_flag once;
  std::call_once(once, [] { autograd::around_nodes(begin_node); });
}

}  // namespace bucketred
