#pragma once

#include <pthread.h>

#include <vector>

#include "monitor/abort_signal.h"

namespace bucketred::monitor {

// While it lives, the thread that made it waits for other ranks. That lets the watchdog's thread
// report a stall, and end the wait at Ctrl-C: see [Note: Ctrl-C].
class Wait {
 public:
  // The watchdog's thread calls `wake`, which must be quick, to have `run_signal_handler` called.
  explicit Wait(std::shared_ptr<AbortSignal> abort_signal, std::function<void()> wake = nullptr);
  Wait(const Wait&) = delete;
  ~Wait();

  // If it was woken for SIGINT, runs Python's default handler, and aborts if that raises.
  void run_signal_handler();

  // Of the waits under way: in the group of `rank_status`, and in any other.
  struct Longest {
    Clock::duration here = {}, elsewhere = {};
  };
  static Longest longest(const RankStatus& rank_status);

 private:
  friend class WaitRegistry;

  const std::shared_ptr<AbortSignal> abort_signal_;
  const std::function<void()> wake_;
  const Clock::time_point since_ = Clock::now();
  const pthread_t thread_ = pthread_self();
  std::atomic<bool> is_woken_ = false;
};

// The watchdog's thread sleeps in this, without the GIL. It returns after `timeout`, or after
// `wake_watchdog`, or with the abort signals of waits that have outlasted a SIGINT.
std::vector<std::shared_ptr<AbortSignal>> watchdog_sleep(Seconds timeout, pthread_t main_thread);
void wake_watchdog();

}  // namespace bucketred::monitor
