#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/element.h"
#include "kernels/halves.h"

namespace bucketred::kernels {
namespace {

// A thread is worth waking for this many elements.
constexpr int64_t kGrain = 1 << 17;

template <typename M>
C10_ALWAYS_INLINE void move_run(const typename M::From* from, typename M::To* to, int64_t count,
                                typename M::Math scale) {
  // The two are the same run or apart, so no iteration depends on another.
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < count; ++i) M::apply(from[i], to[i], scale);
}

#ifdef __x86_64__
template <typename M>
BUCKETRED_AVX2 void move_run_avx2(const typename M::From* from, typename M::To* to, int64_t count,
                                  typename M::Math scale) {
  if constexpr (!M::kAdds && std::is_same_v<typename M::From, typename M::To> && sizeof(*to) == 2) {
    // Shared memory scales as it sums, and converting for nothing would halve the speed.
    if (scale == 1) return void(std::memmove(static_cast<void*>(to), from, count * sizeof(*to)));
  }
  constexpr bool kHasHalf =
      std::is_same_v<typename M::From, c10::Half> || std::is_same_v<typename M::To, c10::Half>;
  if constexpr (kHasHalf && std::is_same_v<typename M::Math, float>) {
    for (; count >= kBlock; from += kBlock, to += kBlock, count -= kBlock) {
      float from_block[kBlock], old_block[kBlock], result[kBlock];
      const auto* in = widen(from, from_block);
      const auto* old = M::kAdds ? widen(to, old_block) : nullptr;
      for (int i = 0; i < kBlock; ++i) {
        result[i] = M::compute(in[i], M::kAdds ? static_cast<float>(old[i]) : 0.f, scale);
      }
      narrow(result, to);
    }
  }
  move_run<M>(from, to, count, scale);
}

// A bucket is too large for the cache and is not read until it is sent, so a long run is written
// past the cache. That spares reading the old contents first, which is half of a plain store's
// time.
constexpr int64_t kStreamBytes = 128 << 10;
constexpr int kLine = 64;

// `from` is null for zeros.
template <typename M>
BUCKETRED_AVX2 void stream_run(const typename M::From* from, typename M::To* to, int64_t count,
                               typename M::Math scale) {
  using To = typename M::To;
  constexpr int kBytes = 8 * kLine, kCount = kBytes / sizeof(To);
  alignas(kLine) To block[kCount] = {};
  const auto edge = [&](int64_t length) {
    if (from) move_run<M>(std::exchange(from, from + length), block, length, scale);
    to = std::copy_n(block, length, to);
    count -= length;
  };
  edge(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine / sizeof(To)));
  for (; count >= kCount; to += kCount, count -= kCount) {
    if (from) move_run_avx2<M>(std::exchange(from, from + kCount), block, kCount, scale);
    for (size_t i = 0; i < kBytes / sizeof(__m256i); ++i) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i, reinterpret_cast<__m256i*>(block)[i]);
    }
  }
  edge(count);
  _mm_sfence();
}
#endif

// `tensor` is null for zeros.
template <typename M>
void move_dense(typename M::Tensor* tensor, typename M::Bucket* bucket, int64_t count,
                typename M::Math scale, [[maybe_unused]] bool is_cached) {
  const auto* from = M::from(tensor, bucket);
  auto* to = M::to(tensor, bucket);
#ifdef __x86_64__
  static const bool has_avx2 = __builtin_cpu_supports("avx2");
  if constexpr (M::kPacks) {
    const bool is_long = count * static_cast<int64_t>(sizeof(*to)) >= kStreamBytes;
    if (has_avx2 && is_long && !is_cached && static_cast<const void*>(from) != to) {
      return stream_run<M>(from, to, count, scale);
    }
  }
  if (has_avx2 && from) return move_run_avx2<M>(from, to, count, scale);
#endif
  if (from) return move_run<M>(from, to, count, scale);
  std::memset(static_cast<void*>(to), 0, count * sizeof(*to));
}

// Moves the elements [begin, end) of a segment.
template <typename M>
void move_part(const Job& job, const Segment& segment, int64_t begin, int64_t end) {
  const auto scale = static_cast<typename M::Math>(job.scale);
  auto* bucket = static_cast<typename M::Bucket*>(job.bucket) + segment.offset;
  auto* tensor = static_cast<typename M::Tensor*>(segment.tensor);
  if (segment.layout == Segment::kDense) {
    return move_dense<M>(tensor ? tensor + begin : nullptr, bucket + begin, end - begin, scale,
                         job.is_cached);
  }
  const Layout& layout = job.layouts[segment.layout];
  const int64_t width = layout.sizes[layout.dims - 1], stride = layout.strides[layout.dims - 1];
  while (begin < end) {
    const int64_t count = std::min(end - begin, width - begin % width);
    auto* row = tensor + locate(layout, begin);
    if (stride == 1) {
      move_dense<M>(row, bucket + begin, count, scale, job.is_cached);
    } else {
      for (int64_t i = 0; i < count; ++i, row += stride) {
        M::apply(*M::from(row, bucket + begin + i), *M::to(row, bucket + begin + i), scale);
      }
    }
    begin += count;
  }
}

// Looks at each stretch while it is still in the cache.
template <typename M>
void pack_part_with_flag(const Job& job, const Segment& segment, int64_t begin, int64_t end) {
  constexpr int64_t kStretch = 4096;
  const auto* bucket = static_cast<const typename M::Bucket*>(job.bucket) + segment.offset;
  int found = 0;
  for (; begin < end; begin += kStretch) {
    const int64_t stop = std::min(begin + kStretch, end);
    move_part<M>(job, segment, begin, stop);
    for (int64_t i = begin; i < stop; ++i) found |= is_nonfinite(bucket[i]);
  }
  if (found) __atomic_store_n(job.flags + (&segment - job.segments.data()), true, __ATOMIC_RELAXED);
}

}  // namespace

void run_on_cpu(const Job& job) {
  void (*move)(const Job&, const Segment&, int64_t, int64_t) = nullptr;
  visit_move(job, [&](auto kind) {
    using M = decltype(kind);
    move = move_part<M>;
    if constexpr (M::kPacks) {
      if (job.flags) move = pack_part_with_flag<M>;
    }
  });
  int64_t total = 0;
  for (const Segment& segment : job.segments) total += segment.numel;

  at::parallel_for(0, total, kGrain, [&](int64_t begin, int64_t end) {
    for (const Segment& segment : job.segments) {
      if (end <= 0) return;
      if (begin < segment.numel) {
        move(job, segment, std::max<int64_t>(begin, 0), std::min(end, segment.numel));
      }
      begin -= segment.numel;
      end -= segment.numel;
    }
  });
}

}  // namespace bucketred::kernels
