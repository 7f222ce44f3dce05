// The arithmetic of one element, for devices and hosts alike. Where a device has an instruction
// for a step it takes that, and gets the same bits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "flyweight/kernels/encoding.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define FLYWEIGHT_INLINE __device__ __forceinline__
#define FLYWEIGHT_UNROLL _Pragma("unroll")
#else
#define FLYWEIGHT_INLINE inline
#define FLYWEIGHT_UNROLL
#endif

namespace flyweight::kernels::cuda {

constexpr std::uint32_t kSignBit = 0x80000000U;
constexpr std::uint32_t kExponentBits = 0x7F800000U;

FLYWEIGHT_INLINE std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
FLYWEIGHT_INLINE float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Magnitudes order as their bits do, with NaN on top.
FLYWEIGHT_INLINE float larger_magnitude(float a, float b) {
  const std::uint32_t left = bits_of(a) & ~kSignBit;
  const std::uint32_t right = bits_of(b) & ~kSignBit;
  return float_of(left < right ? right : left);
}

/// Limits the magnitude and lets NaN through.
FLYWEIGHT_INLINE float saturate(float value, float limit) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

FLYWEIGHT_INLINE float widen_f16(std::uint32_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(code)));
#else
  const std::uint32_t magnitude = (code & 0x7FFF) << 13;
  const float value = (code & 0x7C00) == 0x7C00 ? float_of(magnitude | kExponentBits)
                                                : float_of(magnitude) * 0x1p112F;
  return (code & 0x8000) == 0 ? value : -value;
#endif
}

/// `code` is in the low bits.
template <Encoding kEncoding>
FLYWEIGHT_INLINE float decode(std::uint32_t code) {
  if constexpr (kEncoding == Encoding::kF32) {
    return float_of(code);
  } else if constexpr (kEncoding == Encoding::kF16) {
    return widen_f16(code);
  } else if constexpr (kEncoding == Encoding::kBF16) {
    return float_of(code << 16);
  } else if constexpr (kEncoding == Encoding::kE4M3) {
    // Under the sign of an f32, the other bits are the value over 2^120, subnormals included.
    const std::uint32_t spread = static_cast<std::int32_t>(code << 24) >> 4 & 0x87F00000U;
    return (code & 0x7F) == 0x7F ? float_of(~kSignBit) : float_of(spread) * 0x1p120F;
  } else if constexpr (kEncoding == Encoding::kE5M2) {
    return widen_f16(code << 8);
  } else {
    return static_cast<float>(static_cast<std::int8_t>(code));
  }
}

/// To nearest, ties to even. Magnitudes from 2^(bias + 1) up are the caller's to clamp.
template <int kExponentWidth, int kMantissaWidth>
FLYWEIGHT_INLINE std::uint32_t round_to_small_float(float value) {
  constexpr std::uint32_t kBias = (1 << (kExponentWidth - 1)) - 1;
  constexpr int kDropped = 23 - kMantissaWidth;
  constexpr int kWidth = kExponentWidth + kMantissaWidth;
  const std::uint32_t bits = bits_of(value) & ~kSignBit;
  const std::uint32_t sign = bits_of(value) >> 31 << kWidth;
  if (bits > kExponentBits) return sign | ((1 << kWidth) - 1);
  if (bits < (128 - kBias) << 23) {
    // Adding a float whose last place is one subnormal step makes the adder do the rounding.
    constexpr std::uint32_t kAnchor = (127 - kBias + kDropped + 1) << 23;
    return sign | (bits_of(float_of(bits) + float_of(kAnchor)) - kAnchor);
  }
  const std::uint32_t odd = bits >> kDropped & 1;
  return sign | (bits + odd + (1 << (kDropped - 1)) - 1 - ((127 - kBias) << 23)) >> kDropped;
}

/// To nearest. The 8-bit encodings saturate, and INT8 stores NaN as zero.
template <Encoding kEncoding>
FLYWEIGHT_INLINE std::uint32_t encode(float value) {
  constexpr float kLargest = grid_of(kEncoding).largest;
  if constexpr (kEncoding == Encoding::kF32) {
    return bits_of(value);
  } else if constexpr (kEncoding == Encoding::kInt8) {
    const float code = value == value ? rintf(saturate(value, kLargest)) : 0;
    return static_cast<std::uint32_t>(static_cast<std::int32_t>(code)) & 0xFF;
#if __CUDA_ARCH__ >= 890
  } else if constexpr (kEncoding == Encoding::kE4M3) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#endif
#ifdef __CUDA_ARCH__
  } else if constexpr (kEncoding == Encoding::kF16) {
    return __half_as_ushort(__float2half_rn(value));
  } else if constexpr (kEncoding == Encoding::kBF16) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  } else if constexpr (kEncoding == Encoding::kF16) {
    return round_to_small_float<5, 10>(saturate(value, 0x1p16F));
  } else if constexpr (kEncoding == Encoding::kBF16) {
    return round_to_small_float<8, 7>(value);
#endif
  } else if constexpr (kEncoding == Encoding::kE4M3) {
    return round_to_small_float<4, 3>(saturate(value, kLargest));
  } else {
    return round_to_small_float<5, 2>(saturate(value, kLargest));
  }
}

/// Moves a value to one of its two neighbours on the grid, the nearer the likelier.
FLYWEIGHT_INLINE float round_at_random(float value, Grid grid, float fraction) {
  const float binade = float_of(bits_of(value) & kExponentBits);
  const float step = fmaxf(binade * grid.relative_step, grid.least_step);
  const float inverse_step = float_of((254U << 23) - bits_of(step));  // a power of two
  return copysignf(floorf(fabsf(value) * inverse_step + fraction) * step, value);
}

}  // namespace flyweight::kernels::cuda
