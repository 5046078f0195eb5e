// NVRTC has no standard library and cannot read torch's headers. This is the little that the
// kernel's body takes from them. Only cuda.cu includes it.
#pragma once

#define C10_HOST_DEVICE __device__

using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
static_assert(sizeof(int64_t) == 8 && sizeof(uintptr_t) == sizeof(void*));

namespace std {

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <bool kCondition, typename Then, typename Else>
struct conditional {
  using type = Then;
};
template <typename Then, typename Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool kCondition, typename Then, typename Else>
using conditional_t = typename conditional<kCondition, Then, Else>::type;

}  // namespace std

// Both types convert through float and round to nearest even, as torch's do.
namespace c10 {

struct Half {
  uint16_t x;

  Half() = default;
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x));
    return value;
  }
};

struct BFloat16 {
  uint16_t x;

  BFloat16() = default;
  __device__ BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(x) : "f"(value));
#else
    constexpr uint16_t kNaN = 0x7fc0;
    const uint32_t bits = __float_as_uint(value);
    const uint32_t is_odd = (bits >> 16) & 1;
    x = value != value ? kNaN : static_cast<uint16_t>((bits + 0x7fff + is_odd) >> 16);
#endif
  }
  __device__ operator float() const { return __uint_as_float(uint32_t{x} << 16); }
};

}  // namespace c10
