#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "transport/transport.h"

namespace bucketred {

// Averages the buckets of a stock DDP, as its comm hook.
//
// A back end aborts the process, or hangs, if ranks bring it different sizes. So the ranks compare
// each bucket on the channel before they sum it. A thread of its own does both, while backward goes
// on. Where collectives are ordered, a thread could launch them in another order on each rank, so
// there the caller does it: it waits for the comparison, and a side stream waits for the sum.
class StockHook {
 public:
  struct Job {
    at::Tensor buffer;
    std::vector<at::Tensor> parameters;
    size_t index;
    bool is_last;
    bool is_uncounted;  // This rank has joined, and the mean is over those that have not.

    // Receives the mean, on the stream that made it, or an error. Any thread may call it.
    std::function<void(const at::Tensor&, std::exception_ptr)> done;
  };

  StockHook(std::unique_ptr<Transport> transport, std::optional<at::ScalarType> wire);

  // It waits for the jobs that were submitted, so the caller must not hold the GIL.
  ~StockHook();

  // One thread at a time may call it.
  void submit(Job job);

 private:
  class Averager;
  struct Queue;

  std::shared_ptr<Averager> averager_;
  std::shared_ptr<Queue> queue_;
  std::map<c10::DeviceType, bool> is_ordered_;
  std::thread worker_;
};

}  // namespace bucketred
