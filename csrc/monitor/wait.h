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

 private:
  friend class RankStatus;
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

// [Note: Ctrl-C]
// Python only notes a signal, and runs its handler when the main thread is next in Python. So a
// handler of ours stands in front of Python's, and notes the time of each SIGINT. If a wait then
// goes on for a moment:
//
// - Python's default handler is sure to raise, so the wait is ended. The main thread is woken to
//   run that handler. Another thread, for which the main one waits in native code, cannot run it.
// - The user's own handler may save a checkpoint, which it cannot in the middle of a round. It runs
//   after the wait, which only the third signal ends.
//
// A wait is ended through its abort signal, so the rank leaves its group as after a loss. On the
// way to Python, what the handler has raised takes the place of the PeerLost.
namespace interrupts {

struct Interpreter {
  void (*run_handlers)();  // Throws what one of them raises.
  bool (*has_default_handler)();
  const void* code;  // The address of any of its functions, by which to recognise its handler.
};

// Once, before any other call.
void set_interpreter(Interpreter interpreter);

// Each `signal.signal` drops our handler. This puts it back, and returns whether it had to. Only
// for the watchdog's thread.
bool install_handler(pthread_t main_thread);

// On the main thread, runs Python's pending handlers, and returns whether one has raised.
bool run_handlers();

// On the main thread, throws what a handler has raised, if anything.
void rethrow();

}  // namespace interrupts
}  // namespace bucketred::monitor
