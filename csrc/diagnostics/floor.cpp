#include "diagnostics/floor.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define BUCKETRED_CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define BUCKETRED_CLONED
#endif

namespace bucketred::bench {
namespace {

void meet(int64_t& counter, int64_t ranks) {
  using Clock = std::chrono::steady_clock;
  const std::atomic_ref<int64_t> arrivals(counter);
  const int64_t all = (arrivals++ / ranks + 1) * ranks;
  for (int spins = 0; spins < 10'000 && arrivals < all;) ++spins;
  if (arrivals >= all) return;
  for (const auto deadline = Clock::now() + std::chrono::minutes(1); arrivals < all;) {
    if (Clock::now() > deadline) throw std::runtime_error("A rank did not come to the floor.");
    sched_yield();
  }
}

BUCKETRED_CLONED void average_two(float* __restrict a, float* __restrict b, int64_t count) {
  for (int64_t i = 0; i < count; ++i) a[i] = b[i] = (a[i] + b[i]) * 0.5f;
}

BUCKETRED_CLONED void average_many(std::span<float* const> buffers, int64_t at, int64_t end) {
  constexpr int64_t kBlock = 256;
  const float scale = 1.f / static_cast<float>(buffers.size());
  for (; at < end; at += kBlock) {
    const int64_t count = std::min(kBlock, end - at);
    float totals[kBlock] = {};
    for (const float* buffer : buffers) {
      for (int64_t i = 0; i < count; ++i) totals[i] += buffer[at + i];
    }
    for (float* buffer : buffers) {
      for (int64_t i = 0; i < count; ++i) buffer[at + i] = totals[i] * scale;
    }
  }
}

}  // namespace

void average_share(std::span<float* const> buffers, int64_t numel, int64_t& counter, int rank) {
  const int64_t ranks = std::ssize(buffers);
  const int64_t begin = numel * rank / ranks, end = numel * (rank + 1) / ranks;
  meet(counter, ranks);
  if (ranks == 2) {
    average_two(buffers[0] + begin, buffers[1] + begin, end - begin);
  } else {
    average_many(buffers, begin, end);
  }
  meet(counter, ranks);
}

}  // namespace bucketred::bench
