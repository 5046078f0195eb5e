#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace bucketred::autograd {

// Reports each arrival of a parameter's gradient, right after autograd has added it to `.grad`, on
// the thread and stream that did so.
//
// [Note: no accumulator is held]
// A held AccumulateGrad node goes stale: after `param.data = ...` a new dtype silently replaces it,
// a new shape makes autograd raise, and it pins the stream that it was made on. So a gradient hook
// is a pre hook of the tensor itself, which autograd runs for whichever accumulator the graph has,
// and which puts a post hook on that accumulator. The post-accumulate-grad slot is left to users.
//
// Python's first `register_hook` on a tensor clears its C++ hooks. A gradient hook that is cleared
// holds the accumulator after all, until `repair_all`, which it asks for.
class GradHook {
 public:
  class Listener {
   public:
    // Receives the gradient that autograd was given, which is undefined if there was none.
    virtual void after_accumulate(const at::Tensor& incoming) = 0;

    // Autograd is about to add to `.grad`. Only after `enable_before_accumulate`.
    virtual void before_accumulate() = 0;

   protected:
    ~Listener() = default;
  };

  // A gradient hook `claims` the tensor if its listener will take the gradient, and does not only
  // observe it.
  GradHook(at::Tensor parameter, bool claims, std::weak_ptr<Listener> listener);
  ~GradHook();

  GradHook(const GradHook&) = delete;
  GradHook& operator=(const GradHook&) = delete;

  void enable_before_accumulate();

  // Puts every hook that has been cleared on its tensor again.
  static void repair_all();

  // Sets the function by which a cleared gradient hook asks for `repair_all` as soon as may be. It
  // is called in the midst of the clearing, when no hook can be added.
  static void on_cleared(void (*ask_for_repair)());

  // See [Note: prefetching].
  void prefetch_autograd() const;
  void prefetch_hook() const;

  // Whether another hook claims the parameter too. Passing it in spares a cache miss.
  bool is_shared(const at::Tensor& parameter) const;

  struct State;

 private:
  std::shared_ptr<State> state_;
  const void *meta_, *hook_;  // Only to prefetch: they may be gone.
};

}  // namespace bucketred::autograd
