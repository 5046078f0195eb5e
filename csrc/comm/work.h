#pragma once

#include <functional>
#include <utility>
#include <vector>

namespace bucketred {

// Collectives in flight, and the steps that follow them. Until `wait` returns, nobody may read or
// write their tensors. One thread at a time may use it, which need not be the one that launched.
class Work {
 public:
  using Step = std::function<void()>;

  Work() = default;  // Complete already.
  explicit Work(Step wait) { steps_.push_back(std::move(wait)); }
  Work(Work&&) = default;
  Work& operator=(Work&&) = default;

  // Makes `wait` go on to wait for `next`.
  void append(Work next) {
    for (Step& step : next.steps_) steps_.push_back(std::move(step));
  }

  // Makes `wait` go on to run `step`, on the waiter's thread and current stream.
  [[nodiscard]] Work then(Step step) && {
    steps_.push_back(std::move(step));
    return std::move(*this);
  }

  // Runs the chain in order, once. If a step throws, or nobody waits, the rest never runs. For a
  // collective on a CPU it blocks. For one on a device it may only make the current stream wait.
  void wait() {
    for (const Step& step : std::exchange(steps_, {})) step();
  }

 private:
  std::vector<Step> steps_;
};

}  // namespace bucketred
