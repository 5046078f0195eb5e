#include "card/process.h"

#include <Python.h>
#include <c10/util/Exception.h>
#include <pthread.h>

#include <atomic>

#include "card/findings.h"

namespace simulated_card {
namespace {

int cards_in_process = 0;
std::atomic<bool> has_been_used = false;
bool was_forked_after_use = false;

std::recursive_mutex& cards_mutex() { return immortal<std::recursive_mutex>(); }

void start_child() {
  new (&cards_mutex()) std::recursive_mutex;  // Its owner is a thread of the parent.
  was_forked_after_use = has_been_used;
  take_reports();
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_cards() { return std::unique_lock(cards_mutex()); }

void set_up_process(int cards) {
  cards_in_process = cards;
  pthread_atfork([] { cards_mutex().lock(); }, [] { cards_mutex().unlock(); }, start_child);
  std::atexit(fail_process_if_reported);
}

int card_count() { return cards_in_process; }

void note_use() {
  TORCH_CHECK(!was_forked_after_use, "CUDA error: initialization error (in a forked process)");
  has_been_used.store(true, std::memory_order_relaxed);
}

bool is_in_bad_fork() { return was_forked_after_use; }

void without_gil(const std::function<void()>& wait) {
  if (!Py_IsInitialized() || !PyGILState_Check()) return wait();
  // No destructor takes the GIL back: at exit, Python ends a daemon thread by unwinding it there.
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    wait();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
}

}  // namespace simulated_card
