#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "autograd/compat.h"

namespace bucketred::autograd {

// The outputs of one wrapper's forwards. An output hook tells that a backward passes through a
// forward, even one that used no parameter, and whether that forward ran inside `no_sync()`. It is
// a pre hook on the output's node, so outputs stay the very objects that the module returned.
//
// Any thread may use it: graphs are freed wherever their last reference goes.
class OutputHooks : public std::enable_shared_from_this<OutputHooks> {
 public:
  enum class Forward { local, synced };

  explicit OutputHooks(std::function<void(Forward)> listener) : listener_(std::move(listener)) {}

  // Whether the user is inside `no_sync()` now.
  std::atomic<bool> no_sync = false;

  // The user wants the next backward to be a round, whichever forwards it passes through.
  std::atomic<bool> round_is_due = false;

  void add(const at::Tensor& output);

  // Whether any live graph has a local forward.
  bool any_local() const;

  // What a task will pass through: `synced` if any such forward is.
  std::optional<Forward> find(const Task& task) const;

 private:
  struct Hook;

  std::function<void(Forward)> listener_;
  mutable std::mutex mutex_;
  std::unordered_map<const Hook*, std::pair<Node*, Forward>> live_;
  size_t local_ = 0;
};

}  // namespace bucketred::autograd
