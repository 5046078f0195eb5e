#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "comm/shm/segment.h"
#include "monitor/abort_signal.h"

namespace bucketred::shm {

// How a rank waits for the others, and learns that one is lost. Any thread may use it.
//
// A waiter spins for a few microseconds, then offers its core to whoever wants it, then sleeps
// on a futex. A sleeper wakes ten times a second to see that all ranks are still present.
// Of a frozen one, only the abort signal can tell.
class Peers {
 public:
  enum class Progress { none, some, done };

  Peers(Segment& segment, std::chrono::milliseconds timeout,
        std::shared_ptr<AbortSignal> abort_signal);

  // Calls `step` until it is done, or throws a PeerLost. `is_awaited` says whom it waits for.
  void await(const std::function<Progress()>& step, const std::function<bool(int)>& is_awaited);

  // Call after a change that may end a wait.
  void wake_all();

  // This rank will not come again. If it leaves a collective unfinished, its memory is about to
  // lose the values that it posted, so no rank may trust a result from now on.
  void leave(bool is_midway);

 private:
  enum class Cause : uint32_t { left = 1, died, late };
  struct Shared;

  Progress sleep(const std::function<Progress()>& step);
  void blame(Cause cause, int rank);
  std::string explain() const;

  Segment& segment_;
  Shared& shared_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<AbortSignal> abort_signal_;
  const AbortSignal::Hook hook_;
};

}  // namespace bucketred::shm
