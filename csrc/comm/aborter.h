#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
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

  // A back end whose waits block the host has a `host_timeout`.
  Aborter(c10::intrusive_ptr<c10d::Backend> backend, std::optional<Seconds> host_timeout);
  Aborter(const Aborter&) = delete;
  ~Aborter() { start(); }

  // Returns at once. It does nothing the second time, or in a forked child.
  void start();

  // Returns whether the abort has ended.
  bool wait(Seconds patience) const;

  // To hold around a call of the back end, for which an abort waits a moment. Throws if one has
  // been started.
  std::unique_lock<std::timed_mutex> hold_off();

  // Keeps a collective that nobody will wait for, and so its tensors, while it can write to them.
  void keep(TorchWork work);

  // Returns once the host has seen the collective succeed. Throws if it fails or times out, or if
  // the abort signal trips.
  bool waits_on_host() const;
  void wait_on_host(c10d::Work& work, const AbortSignal& abort_signal);

  // Runs the first collective, in which NCCL connects, on a thread that is left behind if the
  // abort signal trips.
  void connect(c10::Device device, const std::shared_ptr<AbortSignal>& abort_signal);

  // For a back end on which the user's code waits too, where torch may abort it a second time.
  void share_with_user();

  // Call it without the GIL, before Python exits. From then on our threads free no tensor, for
  // which they might need the GIL.
  static void note_python_exits();

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace bucketred
