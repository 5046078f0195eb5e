// [Note: Ctrl-C]
// Python only notes a signal, and runs its handler when the main thread is next in Python. So a
// handler of ours stands in front of Python's, and notes the time of each SIGINT. If a wait then
// goes on for a moment:
//
// - On the main thread, it is woken and runs Python's handlers. Unless one raises, it waits on.
// - On another thread, for which the main thread waits in native code, no handler can run. It is
//   ended if Python's is the default one, which is sure to raise, and otherwise only at the third
//   signal.
//
// To end a wait is to trip its tripwire, so the rank leaves its group as after a loss. On the way
// to Python, what the handler has raised takes the place of the PeerLost.
#pragma once

#include <pthread.h>

#include <chrono>
#include <optional>

namespace bucketred::liveness::interrupts {

struct Interpreter {
  void (*run_handlers)();  // Throws what one of them raises.
  const void* code;        // Any function of its own.
};

// Once, before any other call.
void serve(Interpreter interpreter);

// Each `signal.signal` drops our handler. This puts it back, and returns whether it had to. One
// thread calls these two.
bool listen(pthread_t main_thread);

// When the first SIGINT since the last call came.
std::optional<std::chrono::steady_clock::time_point> take();

// These do nothing but on the main thread. The first keeps what a handler raises, and returns
// whether it has anything. The second throws that.
bool run_handlers();
void rethrow();

}  // namespace bucketred::liveness::interrupts
