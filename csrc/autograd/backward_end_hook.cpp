#include "autograd/backward_end_hook.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace bucketred::autograd {
namespace {

using BackwardEndHooks = std::vector<std::shared_ptr<BackwardEndHook>>;

void follow_current_task(const BackwardEndHooks& watches) {
  if (const std::optional<Task> task = Task::current()) {
    for (const auto& watch : watches) watch->follow(*task);
  }
}

// Runs in the task that is one level out, after the node that ran an inner backward.
struct Climb final : torch::autograd::FunctionPostHook {
  explicit Climb(BackwardEndHooks watches) : watches(std::move(watches)) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                            const torch::autograd::variable_list&) override {
    follow_current_task(std::exchange(watches, {}));
    return outputs;
  }

  BackwardEndHooks watches;
};

}  // namespace

// The one callback that all watches of a task share, so that they end in one order on all ranks.
// The engine owns it.
class BackwardEndHook::Ending : public std::enable_shared_from_this<Ending> {
 public:
  explicit Ending(const Task& task)
      : id_(task.id()),
        outermost_(task.is_outermost()),
        is_outer_(outermost_ ? nullptr : task.test_for_outer()),
        read_error_(task.error_reader()) {}

  static void join(const Task& task, std::shared_ptr<BackwardEndHook> watch) {
    std::shared_ptr<Ending> ending;
    const std::lock_guard lock(registry().mutex);
    std::weak_ptr<Ending>& known = registry().endings[task.id()];
    if (!(ending = known.lock())) {
      known = ending = std::make_shared<Ending>(task);
      ending->queue();
    }
    ending->watches_.push_back(std::move(watch));
  }

  ~Ending() {
    const BackwardEndHooks watches = take_watches();
    if (!outermost_ && Task::current()) {
      // The node that ran this task may yet raise, or catch its error: the outer task decides.
      follow_current_task(watches);
    } else if (!called_) {
      try {
        end(watches, read_error_());
      } catch (const std::exception&) {
        // Backward's own error is on its way to the user.
      }
    }
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_map<uint64_t, std::weak_ptr<Ending>> endings;
  };

  // Never destroyed: engine threads outlive static destructors.
  static Registry& registry() {
    static auto* instance = new Registry;
    return *instance;
  }

  void queue() {
    Task::queue_callback([self = shared_from_this()] { self->call(); });
  }

  BackwardEndHooks take_watches() {
    const std::lock_guard lock(registry().mutex);
    registry().endings.erase(id_);
    // A watch that has reached the outermost task has no more use for inner ones.
    std::erase_if(watches_, [&](const auto& watch) { return !outermost_ && watch->anchored_; });
    return watches_;
  }

  void call() {
    const BackwardEndHooks watches = take_watches();
    const auto goes_last = [](const auto& watch) { return watch->goes_last_.load(); };
    if (!outermost_) {
      called_ = true;
      if (!watches.empty()) climb(watches);
    } else if (std::ranges::any_of(watches, goes_last) && !std::exchange(requeued_, true)) {
      queue();
    } else {
      called_ = true;
      end(watches, std::nullopt);
    }
  }

  void climb(const BackwardEndHooks& watches) const {
    if (Node* outer = current_node()) {
      outer->add_post_hook(std::make_unique<Climb>(watches));
      return;
    }
    for (const std::weak_ptr<BackwardEndHook> weak : watches) {
      Task::before_nodes_until([weak, is_outer = is_outer_](const Task& task) {
        const std::shared_ptr<BackwardEndHook> watch = weak.lock();
        if (watch && is_outer(task)) watch->follow(task);
        return !watch || is_outer(task);
      });
    }
  }

  // If one listener throws, backward has failed for those that follow.
  static void end(BackwardEndHooks watches, std::optional<std::string> failure) {
    std::ranges::sort(watches, {}, [](const auto& watch) { return watch->priority_; });
    std::exception_ptr first;
    for (const auto& watch : watches) {
      if (watch->ended_.exchange(true)) continue;
      try {
        watch->listener_(*watch, failure);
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
  BackwardEndHooks watches_;
  bool requeued_ = false;
  bool called_ = false;
};

void BackwardEndHook::follow(const Task& task) {
  if (anchored_ || ended_) return;
  const std::lock_guard lock(mutex_);
  if (anchored_ || task_id_ == task.id()) return;
  task_id_ = task.id();
  task_ = task.handle();
  Ending::join(task, shared_from_this());
  anchored_ = task.is_outermost();
}

std::optional<Task> BackwardEndHook::outermost() const {
  return anchored_ ? Task::lock(task_) : std::nullopt;
}

bool BackwardEndHook::is_running() const {
  std::unique_lock lock(mutex_);
  const std::optional<Task> task = Task::lock(task_);
  lock.unlock();
  return task && !task->has_failed();
}

}  // namespace bucketred::autograd
