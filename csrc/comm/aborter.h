#pragma once

#include <unistd.h>

#include <chrono>
#include <future>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "monitor/abort_signal.h"

namespace bucketred {

// Ends one NCCL back end: once, and on a thread of its own. Any thread may use it.
//
// [Note: aborting NCCL]
// An abort joins NCCL's threads and frees device memory, so it can block for as long as a lost peer
// or a stuck kernel makes it. Torch aborts on the caller's thread in three places: in `abort()`, in
// the back end's destructor, and in a blocking `wait()` that finds an error. We reach none of them
// from a thread that anybody waits for. Nor is a call safe beside an abort: up to 2.14 it waits for
// the abort's lock, and from 2.15 there is no lock, so it uses a communicator that is being freed.
class Aborter {
 public:
  using TorchWork = c10::intrusive_ptr<c10d::Work>;
  using Seconds = std::chrono::duration<double>;

  // A back end whose waits block the host has a `host_timeout`. Dropping the last reference starts
  // the abort, and the object lives on until that has ended.
  static std::shared_ptr<Aborter> create(c10::intrusive_ptr<c10d::Backend> backend,
                                         std::optional<Seconds> host_timeout);

  // Returns at once. It does nothing the second time, or in a forked child.
  void start();

  // Returns whether the abort has ended.
  bool wait(Seconds timeout) const { return end_.wait_for(timeout) == std::future_status::ready; }

  // Hold it around each call of the back end: an abort waits a second for it. Throws if the abort
  // has been started.
  std::unique_lock<std::timed_mutex> lock_for_call();

  // Keeps a collective that nobody will wait for, and so its tensors, while it can write to them.
  void keep(TorchWork work);

  bool waits_on_host() const { return host_timeout_.has_value(); }

  // Returns once the host has seen the collective succeed. Throws if it fails or times out, or if
  // the abort signal fires.
  void wait_on_host(c10d::Work& work, const AbortSignal& abort_signal);

  // Runs the first collective, in which NCCL connects, on a thread that is left behind if the
  // abort signal fires.
  void connect(c10::Device device, const std::shared_ptr<AbortSignal>& abort_signal);

  // For a back end on which the user's code waits too, where torch may abort it a second time.
  void share_with_user();

  // Call it without the GIL, before Python exits. From then on our threads free no tensor, for
  // which they might need the GIL.
  static void note_python_exits();

 private:
  Aborter(c10::intrusive_ptr<c10d::Backend> backend, std::optional<Seconds> host_timeout)
      : backend_(std::move(backend)), host_timeout_(host_timeout) {}

  void abort();
  void leak() { std::ignore = new std::shared_ptr<Aborter>(self_); }

  std::weak_ptr<Aborter> self_;  // A reference from here does not put the abort off.
  const c10::intrusive_ptr<c10d::Backend> backend_;
  const std::optional<Seconds> host_timeout_;
  const pid_t process_ = getpid();
  std::atomic<bool> is_started_ = false;
  std::timed_mutex calls_;
  std::promise<void> aborted_;
  const std::shared_future<void> end_ = aborted_.get_future();

  std::mutex mutex_;  // For `kept_` and `has_stopped_`.
  std::vector<TorchWork> kept_;
  bool has_stopped_ = false;  // No kernel of the back end can run any more.
};

}  // namespace bucketred
