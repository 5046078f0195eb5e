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
#pragma once

#include <pthread.h>

#include <chrono>
#include <optional>

namespace bucketred::monitor::interrupts {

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

// When the first SIGINT since the last call came. Only for the watchdog's thread.
std::optional<std::chrono::steady_clock::time_point> take_signal();

// On the main thread, runs Python's pending handlers, and returns whether one has raised.
bool run_handlers();

// As `run_handlers`, but only if SIGINT has Python's default handler.
bool run_default_handler();

// On the main thread, throws what a handler has raised, if anything.
void rethrow();

}  // namespace bucketred::monitor::interrupts
