#pragma once

#include <pthread.h>

#include <vector>

#include "monitor/abort_signal.h"

namespace bucketred::monitor {

// While it lives, its thread waits for other ranks. So a stall can be reported, and Ctrl-C can end
// it: see [Note: Ctrl-C].
class Wait {
 public:
  using Clock = std::chrono::steady_clock;

  // `wake` has the waiter call `heed`. It comes from another thread, and must be quick.
  explicit Wait(std::shared_ptr<AbortSignal> abort_signal, std::function<void()> wake = nullptr);
  Wait(const Wait&) = delete;
  ~Wait();

  // If it was woken for a signal, runs Python's default handler, and trips the abort signal if it
  // raises.
  void heed();

  // Of the waits under way: in the group of these rank status, and in any other.
  struct Longest {
    Clock::duration here = {}, elsewhere = {};
  };
  static Longest longest(const RankStatus& rank_status);

 private:
  friend class Watchdog;

  const std::shared_ptr<AbortSignal> abort_signal_;
  const std::function<void()> wake_;
  const Clock::time_point since_ = Clock::now();
  const pthread_t thread_ = pthread_self();
  std::atomic<bool> is_woken_ = false;
};

// One thread of the process calls this over and over, without the GIL. It returns after `patience`,
// or after `wake_watch`, or with the abort signals of waits that SIGINT has found, and that have
// not run its handler.
std::vector<std::shared_ptr<AbortSignal>> keep_watch(std::chrono::duration<double> patience,
                                                     pthread_t main_thread);
void wake_watch();

}  // namespace bucketred::monitor
