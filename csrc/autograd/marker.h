#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace at {
struct RecordFunction;
}

namespace bucketred::autograd {

// A named range in torch.profiler and in NVTX, for as long as it is in scope. Without a profiler it
// costs a few loads.
class Marker {
 public:
  // A `number` follows the name.
  explicit Marker(const char* name, int64_t number = -1);
  ~Marker();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

// Wraps work for another thread, so that a profiler on this one records it.
std::function<void()> with_profiler(std::function<void()> work);

}  // namespace bucketred::autograd
