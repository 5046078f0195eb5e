// [Note: Ctrl-C]
// Python only notes a signal, and runs its handler when the main thread is next in Python. So a
// handler of ours stands in front of Python's, and notes the time of each SIGINT. If a wait then
// goes on for a moment:
//
// - Python's default handler is sure to raise, so the wait is ended. The main thread is woken to
// run
//   that handler. Another thread, for which the main one waits in native code, cannot.
// - The user's own may save a checkpoint, which it cannot in the middle of a round. It runs after
//   the wait, which only the third signal ends.
//
// To end a wait is to trip its abort signal, so the rank leaves its group as after a loss. On the
// way to Python, what the handler has raised takes the place of the PeerLost.
#pragma once

#include <pthread.h>

#include <chrono>
#include <optional>

namespace bucketred::monitor::interrupts {

struct Interpreter {
  void (*run_handlers)();  // Throws what one of them raises.
  bool (*has_default_handler)();
  const void* code;  // Any function of its own.
};

// Once, before any other call.
void serve(Interpreter interpreter);

// Each `signal.signal` drops our handler. This puts it back, and returns whether it had to. One
// thread calls these two.
bool listen(pthread_t main_thread);

// When the first SIGINT since the last call came.
std::optional<std::chrono::steady_clock::time_point> take();

// These do nothing but on the main thread. The first two keep what a handler raises, and return
// whether they have anything. The third throws that.
bool run_handlers();
bool run_default_handler();
void rethrow();

}  // namespace bucketred::monitor::interrupts
