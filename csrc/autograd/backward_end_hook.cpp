#include "autograd/backward_end_hook.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace bucketred::autograd {
namespace {

using torch::autograd::variable_list;
using Hooks = std::vector<std::shared_ptr<BackwardEndHook>>;

void follow_current_task(const Hooks& hooks) {
  if (const std::optional<Task> task = Task::current()) {
    for (const auto& hook : hooks) hook->follow(*task);
  }
}

// Runs in the task that is one level out, after the node that ran an inner backward.
struct Climb final : torch::autograd::FunctionPostHook {
  explicit Climb(Hooks hooks) : hooks(std::move(hooks)) {}

  variable_list operator()(const variable_list& outputs, const variable_list&) override {
    follow_current_task(std::exchange(hooks, {}));
    return outputs;
  }

  Hooks hooks;
};

}  // namespace

// The one callback that all hooks of a task share, so that they end in one order on all ranks.
// The engine owns it.
class BackwardEndHook::SharedCallback : public std::enable_shared_from_this<SharedCallback> {
 public:
  explicit SharedCallback(const Task& task)
      : id_(task.id()),
        outermost_(task.is_outermost()),
        is_outer_(outermost_ ? nullptr : task.test_for_outer()),
        read_error_(task.error_reader()) {}

  static void join(const Task& task, std::shared_ptr<BackwardEndHook> hook) {
    std::shared_ptr<SharedCallback> callback;
    const std::lock_guard lock(registry_.mutex);
    std::weak_ptr<SharedCallback>& known = registry_.callbacks[task.id()];
    if (!(callback = known.lock())) {
      known = callback = std::make_shared<SharedCallback>(task);
      callback->queue();
    }
    callback->hooks_.push_back(std::move(hook));
  }

  ~SharedCallback() {
    const Hooks hooks = take_hooks();
    if (!outermost_ && Task::current()) {
      // The node that ran this task may yet raise, or catch its error: the outer task decides.
      follow_current_task(hooks);
    } else if (!called_) {
      try {
        end(hooks, read_error_());
      } catch (const std::exception&) {
        // Backward's own error is on its way to the user.
      }
    }
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_map<uint64_t, std::weak_ptr<SharedCallback>> callbacks;
  };

  // Never destroyed: engine threads outlive static destructors.
  static inline Registry& registry_ = *new Registry;

  void queue() {
    Task::queue_callback([self = shared_from_this()] { self->call(); });
  }

  Hooks take_hooks() {
    const std::lock_guard lock(registry_.mutex);
    registry_.callbacks.erase(id_);
    // A hook that has reached the outermost task has no more use for inner ones.
    std::erase_if(hooks_, [&](const auto& hook) { return !outermost_ && hook->is_on_outermost_; });
    return hooks_;
  }

  void call() {
    const Hooks hooks = take_hooks();
    const auto goes_last = [](const auto& hook) { return hook->goes_last_.load(); };
    if (!outermost_) {
      called_ = true;
      if (!hooks.empty()) climb(hooks);
    } else if (std::ranges::any_of(hooks, goes_last) && !std::exchange(requeued_, true)) {
      queue();
    } else {
      called_ = true;
      end(hooks, std::nullopt);
    }
  }

  void climb(const Hooks& hooks) const {
    if (Node* outer = current_node()) {
      outer->add_post_hook(std::make_unique<Climb>(hooks));
      return;
    }
    for (const std::weak_ptr<BackwardEndHook> weak : hooks) {
      Task::before_nodes_until([weak, is_outer = is_outer_](const Task& task) {
        const std::shared_ptr<BackwardEndHook> hook = weak.lock();
        if (hook && is_outer(task)) hook->follow(task);
        return !hook || is_outer(task);
      });
    }
  }

  // If one listener throws, backward has failed for those that follow.
  static void end(Hooks hooks, std::optional<std::string> failure) {
    std::ranges::sort(hooks, {}, [](const auto& hook) { return hook->priority_; });
    std::exception_ptr first;
    for (const auto& hook : hooks) {
      if (hook->ended_.exchange(true)) continue;
      try {
        hook->listener_(*hook, failure);
      } catch (const std::exception& error) {
        if (!first) first = std::current_exception();
        if (!failure) failure = error.what();
      }
    }
    if (first) std::rethrow_exception(first);
  }

  const uint64_t id_;
  const bool outermost_;
  const std::function<bool(const Task&)> is_outer_;
  const std::function<std::string()> read_error_;
  Hooks hooks_;
  bool requeued_ = false;
  bool called_ = false;
};

void BackwardEndHook::follow(const Task& task) {
  if (is_on_outermost_ || ended_) return;
  const std::lock_guard lock(mutex_);
  if (is_on_outermost_ || task_id_ == task.id()) return;
  task_id_ = task.id();
  task_ = task.handle();
  SharedCallback::join(task, shared_from_this());
  is_on_outermost_ = task.is_outermost();
}

std::optional<Task> BackwardEndHook::outermost() const {
  return is_on_outermost_ ? Task::lock(task_) : std::nullopt;
}

bool BackwardEndHook::is_running() const {
  std::unique_lock lock(mutex_);
  const std::optional<Task> task = Task::lock(task_);
  lock.unlock();
  return task && !task->has_failed();
}

}  // namespace bucketred::autograd
