#include "comm/aborter.h"

#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

namespace bucketred {
namespace {

// The threads that may be stuck in NCCL. The process's exit gives them a moment. If that is not
// enough, it ends without the destructors of torch and CUDA, which they may still use or block.
class NcclThreads {
 public:
  // Never destroyed. A forked child starts afresh.
  static NcclThreads& instance() {
    static NcclThreads* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new NcclThreads; });
      return new NcclThreads;
    }();
    return *current;
  }

  void start(std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    std::thread([this, action = std::move(action)]() mutable {
      std::exchange(action, nullptr)();
      const std::lock_guard ending(mutex_);
      --running_;
      ended_.notify_all();
    }).detach();
    deadline_ = std::chrono::steady_clock::now() + kPatienceAtExit;
    // Handlers run from the newest, so this one goes before all that exist by now.
    if (running_++ == 0) on_exit([](int status, void*) { instance().finish(status); }, nullptr);
  }

  void free_unless_exiting(std::vector<Aborter::TorchWork> works) {
    const std::lock_guard lock(freeing_);
    for (Aborter::TorchWork& work : works) python_exits_ ? void(work.release()) : work.reset();
  }

  void note_python_exits() {
    const std::lock_guard lock(freeing_);
    python_exits_ = true;
  }

 private:
  static constexpr std::chrono::seconds kPatienceAtExit{3};

  void finish(int status) {
    std::unique_lock lock(mutex_);
    if (ended_.wait_until(lock, deadline_, [&] { return running_ == 0; })) return;
    std::fflush(nullptr);
    _exit(status);
  }

  std::mutex mutex_, freeing_;
  std::condition_variable ended_;
  int running_ = 0;
  std::chrono::steady_clock::time_point deadline_;
  bool python_exits_ = false;
};

bool has_succeeded(c10d::Work& work) {
  try {
    return work.isCompleted() && !work.exception();
  } catch (const std::exception&) {
    return false;
  }
}

// Torch has these hooks from 2.14. A blocking wait that fails runs them just before it aborts.
template <typename Backend>
void before_torch_aborts(Backend& backend, [[maybe_unused]] std::function<void()> hook) {
  if constexpr (requires { backend.supportsAbortHooks(); }) {
    const auto id = reinterpret_cast<int64_t>(&backend);
    if (backend.supportsAbortHooks()) backend.registerAbortHook(id, std::move(hook));
  }
}

thread_local bool is_aborting_thread = false;

}  // namespace

struct Aborter::State : std::enable_shared_from_this<State> {
  State(c10::intrusive_ptr<c10d::Backend> backend, std::optional<Seconds> host_timeout)
      : backend(std::move(backend)), host_timeout(host_timeout) {}

  void start() {
    if (is_started.exchange(true)) return;
    if (getpid() != process) return leak();
    NcclThreads::instance().start([self = shared_from_this()] { self->abort(); });
  }

  void abort() {
    // A call that takes longer is connecting to a rank that is gone, and only an abort ends it.
    if (calls.try_lock_for(std::chrono::seconds(1))) calls.unlock();
    is_aborting_thread = true;
    bool has_worked = true;
    try {
      backend->abort();
    } catch (const std::exception& error) {
      LOG(WARNING) << "bucketred could not abort an NCCL communicator: " << error.what();
      has_worked = false;
      leak();
    }
    std::unique_lock lock(mutex);
    is_quiet = has_worked;
    std::vector<TorchWork> unused = is_quiet ? std::exchange(kept, {}) : std::vector<TorchWork>();
    lock.unlock();
    NcclThreads::instance().free_unless_exiting(std::move(unused));
    aborted.set_value();
  }

  void leak() { std::ignore = new std::shared_ptr<State>(shared_from_this()); }

  std::unique_lock<std::timed_mutex> hold_off() {
    std::unique_lock lock(calls);
    TORCH_CHECK(!is_started, "The NCCL communicator has been aborted.");
    return lock;
  }

  void keep(TorchWork work) {
    std::vector<TorchWork> unused;  // It is freed last, outside the locks.
    const std::unique_lock call(calls, std::try_to_lock);
    const std::lock_guard lock(mutex);
    (is_quiet ? unused : kept).push_back(std::move(work));
    if (!call || is_started) return;
    for (TorchWork& each : std::exchange(kept, {})) {
      (has_succeeded(*each) ? unused : kept).push_back(std::move(each));
    }
  }

  // An aborted kernel ends too, with garbage. The abort signal trips before anything is aborted.
  void wait_on_host(c10d::Work& work, const AbortSignal& abort_signal) {
    using namespace std::chrono_literals;
    const auto began = std::chrono::steady_clock::now();
    for (;;) {
      abort_signal.check();
      if (const auto call = hold_off(); work.isCompleted()) {
        abort_signal.check();
        if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
        return work.synchronize();
      }
      const Seconds waited = std::chrono::steady_clock::now() - began;
      TORCH_CHECK(waited < *host_timeout, "A collective has timed out.");
      std::this_thread::sleep_for(waited < 1s ? 20us : 1000us);
    }
  }

  void run_first_collective(c10::Device device, const AbortSignal& abort_signal) {
    const c10::DeviceGuard guard(device);
    std::vector<at::Tensor> one{at::zeros({1}, at::TensorOptions(device))};
    const TorchWork work = (hold_off(), backend->allreduce(one));
    try {
      wait_on_host(*work, abort_signal);
    } catch (const std::exception&) {
      keep(work);
      throw;
    }
  }

  const c10::intrusive_ptr<c10d::Backend> backend;
  const std::optional<Seconds> host_timeout;
  const pid_t process = getpid();
  std::atomic<bool> is_started = false;
  std::timed_mutex calls;
  std::promise<void> aborted;
  const std::shared_future<void> end = aborted.get_future();

  std::mutex mutex;  // For the next two.
  std::vector<TorchWork> kept;
  bool is_quiet = false;  // No kernel of the back end can run any more.
};

Aborter::Aborter(c10::intrusive_ptr<c10d::Backend> backend, std::optional<Seconds> host_timeout)
    : state_(std::make_shared<State>(std::move(backend), host_timeout)) {}

void Aborter::start() { state_->start(); }

bool Aborter::wait(Seconds patience) const {
  return state_->end.wait_for(patience) == std::future_status::ready;
}

std::unique_lock<std::timed_mutex> Aborter::hold_off() { return state_->hold_off(); }

void Aborter::keep(TorchWork work) { state_->keep(std::move(work)); }

bool Aborter::waits_on_host() const { return state_->host_timeout.has_value(); }

void Aborter::wait_on_host(c10d::Work& work, const AbortSignal& abort_signal) {
  state_->wait_on_host(work, abort_signal);
}

void Aborter::connect(c10::Device device, const std::shared_ptr<AbortSignal>& abort_signal) {
  TORCH_CHECK(waits_on_host(), "Only a back end with blocking waits is connected ahead.");
  const auto task =
      std::make_shared<std::packaged_task<void()>>([state = state_, device, abort_signal] {
        state->run_first_collective(device, *abort_signal);
      });
  std::future<void> done = task->get_future();
  NcclThreads::instance().start([task] { (*task)(); });
  while (done.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready) {
    abort_signal->check();
  }
  done.get();
}

// Once our abort is over, torch finds no communicator left to abort.
void Aborter::share_with_user() {
  before_torch_aborts(*state_->backend, [weak = std::weak_ptr(state_)] {
    const std::shared_ptr<State> state = weak.lock();
    if (!state || is_aborting_thread) return;
    state->start();
    state->end.wait();
  });
}

void Aborter::note_python_exits() { NcclThreads::instance().note_python_exits(); }

}  // namespace bucketred
