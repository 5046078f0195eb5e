// What happens to one element, and where it lies: shared by the CPU and CUDA launchers.
#pragma once

#ifndef __CUDACC_RTC__  // NVRTC gets these from nvrtc_prelude.h.
#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>
#include <type_traits>
#endif

#include "kernels/job.h"

namespace bucketred::kernels {

// [Note: fp16 means]
// fp16 gradients are scaled by a power of two before the sum, which then cannot overflow, and the
// rest of the division is done in fp32 while unpacking. The scaling is exact unless it makes a
// value subnormal, which loss scaling is there to prevent. Rounding in the sum can still put the
// mean of finite inputs just above the largest fp16 value. Such a result becomes that value.
// Infinities, and sums that are truly too large, stay infinite, for GradScaler to see.
constexpr float kHalfMax = 65504.f;
constexpr float kHalfSlack = kHalfMax * (1.f + 1.f / 64);

C10_HOST_DEVICE inline float forgive_rounding(float value) {
  const float size = fabsf(value);
  return ((size > kHalfMax) & (size <= kHalfSlack)) ? copysignf(kHalfMax, value) : value;
}

// By the exponent's bits, so that a loop over it is vectorised for every type.
template <typename T>
C10_HOST_DEVICE inline bool is_nonfinite(const T& value) {
  if constexpr (sizeof(T) == 2) {
    constexpr uint16_t kExponent = std::is_same_v<T, c10::Half> ? 0x7c00 : 0x7f80;
    return (value.x & kExponent) == kExponent;
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    constexpr auto kExponent = static_cast<Bits>(sizeof(T) == 4 ? 0xffull << 23 : 0x7ffull << 52);
    Bits bits;
    memcpy(&bits, &value, sizeof(bits));
    return (bits & kExponent) == kExponent;
  }
}

// One mode between a tensor of T and a bucket of B.
template <Mode kMode, typename T, typename B>
struct Move {
  static constexpr bool kPacks = kMode == Mode::pack;
  static constexpr bool kAdds = kMode == Mode::add;
  using Tensor = T;
  using Bucket = B;
  using From = std::conditional_t<kPacks, T, B>;
  using To = std::conditional_t<kPacks, B, T>;
  using Math = std::conditional_t<sizeof(T) == 8 || sizeof(B) == 8, double, float>;

  // The result before it is rounded to `To`. `old` matters only when adding.
  C10_HOST_DEVICE static Math compute(Math from, Math old, Math scale) {
    const Math value = kAdds ? old + from * scale : from * scale;
    if constexpr (!kPacks && std::is_same_v<To, c10::Half>) {
      return forgive_rounding(static_cast<float>(value));
    } else {
      return value;
    }
  }

  C10_HOST_DEVICE static void apply(const From& from, To& to, Math scale) {
    const Math old = kAdds ? static_cast<Math>(to) : Math{0};
    to = static_cast<To>(compute(static_cast<Math>(from), old, scale));
  }

  C10_HOST_DEVICE static const From* from(const T* tensor, const B* bucket) {
    if constexpr (kPacks) {
      return tensor;
    } else {
      return bucket;
    }
  }

  C10_HOST_DEVICE static To* to(T* tensor, B* bucket) {
    if constexpr (kPacks) {
      return bucket;
    } else {
      return tensor;
    }
  }
};

// The position in a strided tensor of the element that is `index` into its segment.
C10_HOST_DEVICE inline int64_t locate(const Layout& layout, int64_t index) {
  int64_t position = 0;
  for (int dim = layout.dims - 1; dim > 0; --dim) {
    position += index % layout.sizes[dim] * layout.strides[dim];
    index /= layout.sizes[dim];
  }
  return position + index * layout.strides[0];
}

#ifndef __CUDACC_RTC__
template <typename Visitor>
void visit_type(Type type, const Visitor& visitor) {
  switch (type) {
    case Type::f16:
      return visitor(c10::Half{});
    case Type::bf16:
      return visitor(c10::BFloat16{});
    case Type::f32:
      return visitor(float{});
    case Type::f64:
      return visitor(double{});
  }
}

// Calls `visitor` with the job's Move.
template <typename Visitor>
void visit_move(const Job& job, const Visitor& visitor) {
  visit_type(job.tensor_type, [&](auto tensor) {
    visit_type(job.bucket_type, [&](auto bucket) {
      using T = decltype(tensor);
      using B = decltype(bucket);
      switch (job.mode) {
        case Mode::pack:
          return visitor(Move<Mode::pack, T, B>{});
        case Mode::unpack:
          return visitor(Move<Mode::unpack, T, B>{});
        case Mode::add:
          return visitor(Move<Mode::add, T, B>{});
      }
    });
  });
}
#endif

}  // namespace bucketred::kernels
