#include "kernels/slices.h"

#include <ATen/Parallel.h>

#include <cstring>
#include <numeric>

#include "kernels/element.h"
#include "kernels/halves.h"
#include "kernels/pack.h"
#include "kernels/sum.h"

namespace bucketred::kernels {
namespace {

// A task's sum is kept in fp32 lanes, which it is too short to cost much precision.
constexpr int64_t kTask = 1 << 14;
constexpr int64_t kTasksPerThread = 8;

// `loop` takes whether it may use AVX2's fp16 conversions, and is compiled for both answers.
#ifdef __x86_64__
template <typename Loop>
BUCKETRED_AVX2 __attribute__((flatten)) void run_avx2(const Loop& loop) {
  loop(std::true_type());
}
#endif

template <typename Loop>
void run_widest(const Loop& loop) {
#ifdef __x86_64__
  static const bool has_avx2 = best_instructions() != Instructions::portable;
  if (has_avx2) return run_avx2(loop);
#endif
  loop(std::false_type());
}

template <typename T>
double squares_of(const T* values, int64_t count) {
  using Math = std::conditional_t<sizeof(T) == 8, double, float>;
  double total = 0;
  run_widest([&](auto has_avx2) {
    Math lanes[kBlock] = {}, block[kBlock];
    const auto add = [&](const auto* read, int64_t length) {
      for (int i = 0; i < length; ++i) {
        lanes[i] += static_cast<Math>(read[i]) * static_cast<Math>(read[i]);
      }
    };
    int64_t at = 0;
    for (; at + kBlock <= count; at += kBlock) {
      has_avx2 ? add(widen(values + at, block), kBlock) : add(values + at, kBlock);
    }
    add(values + at, count - at);
    total = std::accumulate(lanes, lanes + kBlock, 0.0);
  });
  return total;
}

template <typename T>
void follow_run(float* master, const T* weights, int64_t count) {
  const auto follow_singly = [=](int64_t at, int64_t end) {
    for (; at < end; ++at) {
      if (static_cast<T>(master[at]).x != weights[at].x) master[at] = weights[at];
    }
  };
  run_widest([=](auto has_avx2) {
    int64_t at = 0;
    for (; at + kBlock <= count; at += kBlock) {
      T rounded[kBlock];
      has_avx2 ? narrow(master + at, rounded) : narrow<float, T>(master + at, rounded);
      if (std::memcmp(rounded, weights + at, sizeof(rounded)) != 0) follow_singly(at, at + kBlock);
    }
    follow_singly(at, count);
  });
}

void check(const at::Tensor& slice) {
  TORCH_CHECK(slice.is_cpu() && is_plain(slice) && slice.is_contiguous() && type_of(slice),
              "Expected a contiguous slice of floats on the CPU.");
}

}  // namespace

double sum_of_squares(const at::Tensor& slice) {
  check(slice);
  const int64_t count = slice.numel() * (slice.is_complex() ? 2 : 1);
  std::vector<double> sums((count + kTask - 1) / kTask);
  visit_type(*type_of(slice), [&]<typename T>(T) {
    const auto* values = static_cast<const T*>(slice.const_data_ptr());
    at::parallel_for(0, std::ssize(sums), kTasksPerThread, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        sums[task] = squares_of(values + task * kTask, std::min(kTask, count - task * kTask));
      }
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void follow(const at::Tensor& master, const at::Tensor& weights) {
  check(master);
  check(weights);
  TORCH_CHECK(master.numel() == weights.numel(), "A master has the size of its weights.");
  at::parallel_for(0, master.numel(), kTask * kTasksPerThread, [&](int64_t at, int64_t end) {
    float* run = master.data_ptr<float>() + at;
    if (weights.scalar_type() == at::kHalf) {
      follow_run(run, weights.const_data_ptr<c10::Half>() + at, end - at);
    } else {
      follow_run(run, weights.const_data_ptr<c10::BFloat16>() + at, end - at);
    }
  });
}

}  // namespace bucketred::kernels
