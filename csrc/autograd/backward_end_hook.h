#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "autograd/compat.h"

namespace bucketred::autograd {

// Reports the end of one outermost backward, once, whether it succeeds or raises.
//
// [Note: the end of backward]
// Autograd's engine calls a queued callback when the *current* task ends, and under reentrant
// checkpointing that is an inner one. From there the hook climbs: it attaches to the node that
// started the inner task, and queues the callback again when that node is done. An inner task that
// is over 60 deep, or that spans devices, may end on a thread that does not know this node. The
// hook then waits for the next node that an outer task runs. When a task raises, the engine
// destroys its callbacks without calling them, before the user's handler runs. That is how a hook
// learns of failure.
//
// Autograd's threads call it, and it calls its listener with none of its locks held.
class BackwardEndHook : public std::enable_shared_from_this<BackwardEndHook> {
 public:
  // Receives why backward failed, if it did. It may throw after a success, which fails backward.
  using Listener = std::function<void(const BackwardEndHook&, std::optional<std::string> failure)>;

  // The hooks of one backward are told in order of `priority`, lowest first.
  BackwardEndHook(uint64_t priority, Listener listener)
      : priority_(priority), listener_(std::move(listener)) {}

  // Call this from within the backward, at each event, with the current task.
  void follow(const Task& task);

  // Lets all other callbacks go first, such as the one in which FSDP finishes its gradients.
  void go_last() { goes_last_ = true; }

  // Known once the hook has been followed from it, or has climbed to it.
  std::optional<Task> outermost() const;

  bool belongs_to_another(const Task& outermost) const {
    return is_on_outermost_ && task_id_ != outermost.id();
  }

  // If not, one of autograd's threads is about to report the end, or to carry the hook to an outer
  // task.
  bool is_running() const;

 private:
  class SharedCallback;

  const uint64_t priority_;
  const Listener listener_;
  std::atomic<bool> goes_last_ = false;
  std::atomic<bool> is_on_outermost_ = false;
  std::atomic<bool> ended_ = false;

  mutable std::mutex mutex_;
  std::optional<uint64_t> task_id_;
  std::weak_ptr<torch::autograd::GraphTask> task_;
};

}  // namespace bucketred::autograd
