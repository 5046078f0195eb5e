#include "monitor/interrupts.h"

#include <dlfcn.h>
#include <signal.h>

#include <atomic>
#include <exception>
#include <utility>

namespace bucketred::monitor::interrupts {
namespace {

using Clock = std::chrono::steady_clock;
using Handler = void (*)(int);

Interpreter python;
std::atomic<Handler> pythons_handler = nullptr;
std::atomic<pthread_t> pythons_thread = {};
std::atomic<Clock::rep> first_signal = 0;

// Never destroyed: that would need the interpreter.
std::exception_ptr& raised() {
  static auto* instance = new std::exception_ptr;
  return *instance;
}

bool is_main_thread() { return pthread_equal(pthread_self(), pythons_thread); }

void on_signal(int number) {
  pythons_handler.load()(number);
  Clock::rep none = 0;
  first_signal.compare_exchange_strong(none, Clock::now().time_since_epoch().count());
}

// Another library's may pass the signal on to ours, which would then call it again.
bool is_pythons(Handler handler) {
  if (handler == SIG_DFL || handler == SIG_IGN) return false;
  if (const Handler known = pythons_handler) return handler == known;
  static Handler refused = nullptr;
  Dl_info its, own;
  return std::exchange(refused, handler) != handler &&
         dladdr(reinterpret_cast<void*>(handler), &its) && dladdr(python.code, &own) &&
         its.dli_fbase == own.dli_fbase;
}

}  // namespace

void set_interpreter(Interpreter interpreter) { python = interpreter; }

bool install_handler(pthread_t main_thread) {
  pythons_thread = main_thread;
  struct sigaction found, replaced;
  if (sigaction(SIGINT, nullptr, &found) != 0 || (found.sa_flags & SA_SIGINFO) ||
      found.sa_handler == on_signal || !is_pythons(found.sa_handler)) {
    return false;
  }
  pythons_handler = std::exchange(found.sa_handler, on_signal);
  if (sigaction(SIGINT, &found, &replaced) != 0) return false;
  if (replaced.sa_handler != pythons_handler) sigaction(SIGINT, &replaced, nullptr);
  return true;
}

std::optional<Clock::time_point> take_signal() {
  const Clock::rep came = first_signal.exchange(0);
  return came ? std::optional(Clock::time_point(Clock::duration(came))) : std::nullopt;
}

bool run_handlers() {
  if (!is_main_thread()) return false;
  try {
    python.run_handlers();
  } catch (const std::exception&) {
    raised() = std::current_exception();
  }
  return raised() != nullptr;
}

bool run_default_handler() {
  return is_main_thread() && python.has_default_handler() && run_handlers();
}

void rethrow() {
  if (is_main_thread() && raised()) std::rethrow_exception(std::exchange(raised(), nullptr));
}

}  // namespace bucketred::monitor::interrupts
