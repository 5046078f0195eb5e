#pragma once

#include <map>
#include <mutex>

#include "comm/transport.h"
#include "core/worker.h"

namespace bucketred {

// What a stock DDP hands to its comm hook.
struct StockBucket {
  at::Tensor buffer;
  std::vector<at::Tensor> parameters;
  size_t index;
  bool is_last;
  bool is_uncounted;  // This rank has joined, and the mean is over those that have not.
};

// Averages the buckets of a stock DDP, as its comm hook. A bucket takes three steps:
//
// 1. The caller scales it.
// 2. The ranks compare it on the channel, because a back end aborts the process, or hangs, if they
//    bring it different sizes. Then they launch its sum.
// 3. Its sum is waited for, and its `Done` is called.
//
// Steps 2 and 3 have a thread each, so backward goes on and several sums are in flight. Where
// collectives are ordered, a thread could launch them in another order on each rank, so there the
// caller takes all steps: it waits for the comparison, and a side stream waits for the sum.
class StockHook {
 public:
  // Receives the mean, on the stream that made it, or an error. Any thread may call it.
  using Done = std::function<void(const at::Tensor&, const std::exception_ptr&)>;

  // Its destructor waits for the buckets that were submitted, and must not run under the GIL.
  StockHook(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire)
      : transport_(std::move(transport)), wire_(wire) {}

  // One thread at a time may call it.
  void submit(StockBucket bucket, Done done);

  // For the end of the process. A backward that has raised may leave buckets that wait for other
  // ranks. If they do not come at once, it returns false: no `Done` is called or destroyed from
  // then on, and this object must be leaked.
  bool finish_or_abandon();

 private:
  struct Job;

  std::shared_ptr<Job> prepare(StockBucket bucket, Done done);
  void launch(Job& job);
  int compare(Job& job);
  static void finish(Job& job, std::timed_mutex& reporting);

  const std::unique_ptr<Transport> transport_;
  const std::optional<at::ScalarType> wire_;
  std::map<c10::DeviceType, bool> is_ordered_;

  // Of step 2.
  std::exception_ptr error_;
  bool can_recover_ = false;

  // Held while a `Done` runs, and for good once abandoned. Shared, because the finisher outlives
  // this object if one of its own tasks destroys it.
  const std::shared_ptr<std::timed_mutex> reporting_ = std::make_shared<std::timed_mutex>();

  // Last, so that they end first, and the launcher before the finisher.
  Worker finisher_, launcher_;
};

}  // namespace bucketred
