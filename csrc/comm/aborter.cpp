#include "comm/aborter.h"

#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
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
    deadline_ = std::chrono::steady_clock::now() + kTimeoutAtExit;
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
  static constexpr std::chrono::seconds kTimeoutAtExit{3};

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

std::shared_ptr<Aborter> Aborter::create(c10::intrusive_ptr<c10d::Backend> backend,
                                         std::optional<Seconds> host_timeout) {
  const std::shared_ptr<Aborter> owner(new Aborter(std::move(backend), host_timeout));
  owner->self_ = owner;
  return {owner.get(), [owner](Aborter*) { owner->start(); }};
}

void Aborter::start() {
  if (is_started_.exchange(true)) return;
  if (getpid() != process_) return leak();
  NcclThreads::instance().start([self = self_.lock()] { self->abort(); });
}

void Aborter::abort() {
  // A call that takes longer is connecting to a rank that is gone, and only an abort ends it.
  if (calls_.try_lock_for(std::chrono::seconds(1))) calls_.unlock();
  is_aborting_thread = true;
  std::vector<TorchWork> unused;
  try {
    backend_->abort();
    const std::lock_guard lock(mutex_);
    has_stopped_ = true;
    unused.swap(kept_);
  } catch (const std::exception& error) {
    LOG(WARNING) << "bucketred could not abort an NCCL communicator: " << error.what();
    leak();
  }
  NcclThreads::instance().free_unless_exiting(std::move(unused));
  aborted_.set_value();
}

std::unique_lock<std::timed_mutex> Aborter::lock_for_call() {
  std::unique_lock lock(calls_);
  TORCH_CHECK(!is_started_, "The NCCL communicator has been aborted.");
  return lock;
}

void Aborter::keep(TorchWork work) {
  std::vector<TorchWork> unused;  // It is freed last, outside the locks.
  const std::unique_lock call(calls_, std::try_to_lock);
  const std::lock_guard lock(mutex_);
  (has_stopped_ ? unused : kept_).push_back(std::move(work));
  if (!call || is_started_) return;
  for (TorchWork& each : std::exchange(kept_, {})) {
    (has_succeeded(*each) ? unused : kept_).push_back(std::move(each));
  }
}

// An aborted kernel ends too, with garbage. The abort signal fires before anything is aborted.
void Aborter::wait_on_host(c10d::Work& work, const AbortSignal& abort_signal) {
  using namespace std::chrono_literals;
  const auto began = std::chrono::steady_clock::now();
  for (;;) {
    abort_signal.check();
    if (const auto call = lock_for_call(); work.isCompleted()) {
      abort_signal.check();
      if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
      return work.synchronize();
    }
    const Seconds waited = std::chrono::steady_clock::now() - began;
    TORCH_CHECK(waited < *host_timeout_, "A collective has timed out.");
    std::this_thread::sleep_for(waited < 1s ? 20us : 1000us);
  }
}

void Aborter::connect(c10::Device device, const std::shared_ptr<AbortSignal>& abort_signal) {
  TORCH_CHECK(waits_on_host(), "Only a back end with blocking waits is connected ahead.");
  const auto first_collective = [this, alive = self_.lock(), device, abort_signal] {
    const c10::DeviceGuard guard(device);
    std::vector<at::Tensor> one{at::zeros({1}, at::TensorOptions(device))};
    const TorchWork work = (lock_for_call(), backend_->allreduce(one));
    try {
      wait_on_host(*work, *abort_signal);
    } catch (const std::exception&) {
      keep(work);
      throw;
    }
  };
  const auto task = std::make_shared<std::packaged_task<void()>>(first_collective);
  std::future<void> done = task->get_future();
  NcclThreads::instance().start([task] { (*task)(); });
  while (done.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready) {
    abort_signal->check();
  }
  done.get();
}

// Once our abort is over, torch finds no communicator left to abort.
void Aborter::share_with_user() {
  before_torch_aborts(*backend_, [weak = self_] {
    const std::shared_ptr<Aborter> self = weak.lock();
    if (!self || is_aborting_thread) return;
    self->start();
    self->end_.wait();
  });
}

void Aborter::note_python_exits() { NcclThreads::instance().note_python_exits(); }

}  // namespace bucketred
