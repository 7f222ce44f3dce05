// One thread's run of eight values, and the way between it and memory.
#pragma once

#include <cstring>

#include "flyweight/kernels/cuda/element.h"
#include "flyweight/kernels/cuda/geometry.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels::cuda {

template <class T>
struct Vector {
  T lane[kLanes];
};

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;

template <class Make>
FLYWEIGHT_INLINE auto each_lane(const Make& make) {
  Vector<decltype(make(0))> result;
  FLYWEIGHT_UNROLL
  for (int i = 0; i < kLanes; ++i) result.lane[i] = make(i);
  return result;
}

FLYWEIGHT_INLINE Floats splat(float x) {
  return each_lane([&](int) { return x; });
}
FLYWEIGHT_INLINE Floats operator+(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] + b.lane[i]; });
}
FLYWEIGHT_INLINE Floats operator-(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] - b.lane[i]; });
}
FLYWEIGHT_INLINE Floats operator*(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] * b.lane[i]; });
}
FLYWEIGHT_INLINE Floats operator/(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] / b.lane[i]; });
}
FLYWEIGHT_INLINE Floats exp_of(Floats x) {
  return each_lane([&](int i) { return expf(x.lane[i]); });
}
FLYWEIGHT_INLINE Floats swap_pairs(Floats x) {
  return each_lane([&](int i) { return x.lane[i ^ 1]; });
}

FLYWEIGHT_INLINE Floats zero_from(Floats x, std::int64_t lane) {
  return lane >= kLanes ? x : each_lane([&](int i) { return i < lane ? x.lane[i] : 0; });
}

FLYWEIGHT_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return each_lane([&](int i) { return larger_magnitude(a.lane[i], b.lane[i]); });
}

FLYWEIGHT_INLINE float largest_of(Floats x) {
  float largest = 0;
  FLYWEIGHT_UNROLL
  for (const float value : x.lane) largest = larger_magnitude(largest, value);
  return largest;
}

FLYWEIGHT_INLINE float sum_of(Floats x) {
  float sum = 0;
  FLYWEIGHT_UNROLL
  for (const float value : x.lane) sum += value;
  return sum;
}

/// A vector's codes, as the widest accesses move them. Device memory is aligned to its elements.
template <int kBytes>
struct alignas(kBytes == 1 ? 8 : 16) Codes {
  using Code = std::conditional_t<kBytes == 1, std::uint8_t,
                                  std::conditional_t<kBytes == 2, std::uint16_t, std::uint32_t>>;
  static constexpr int kInWord = 4 / kBytes;

  std::uint32_t words[kLanes / kInWord];

  [[nodiscard]] FLYWEIGHT_INLINE std::uint32_t get(int lane) const {
    return static_cast<Code>(words[lane / kInWord] >> lane % kInWord * 8 * kBytes);
  }
  /// The lane is zero so far.
  FLYWEIGHT_INLINE void set(int lane, std::uint32_t code) {
    words[lane / kInWord] |= code << lane % kInWord * 8 * kBytes;
  }

  FLYWEIGHT_INLINE static bool is_whole(const void* data, std::int64_t count) {
    return count >= kLanes && reinterpret_cast<std::uintptr_t>(data) % alignof(Codes) == 0;
  }

  /// Zeros past the row's end.
  FLYWEIGHT_INLINE static Codes at(const MatrixView& matrix, std::int64_t row,
                                   std::int64_t column) {
    const Code* data = reinterpret_cast<const Code*>(matrix.row(row)) + column;
    const std::int64_t count = matrix.columns - column;
    if (is_whole(data, count)) return *reinterpret_cast<const Codes*>(data);
    Codes codes{};
    FLYWEIGHT_UNROLL
    for (int i = 0; i < kLanes; ++i) codes.set(i, i < count ? data[i] : 0);
    return codes;
  }

  FLYWEIGHT_INLINE void put(const MutableMatrix& matrix, std::int64_t row,
                            std::int64_t column) const {
    Code* data = reinterpret_cast<Code*>(matrix.row(row)) + column;
    const std::int64_t count = matrix.columns - column;
    if (is_whole(data, count)) {
      *reinterpret_cast<Codes*>(data) = *this;
      return;
    }
    FLYWEIGHT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) data[i] = static_cast<Code>(get(i));
    }
  }
};

template <Encoding kEncoding>
using CodesOf = Codes<block_size(kEncoding).bytes>;

template <Encoding kEncoding>
FLYWEIGHT_INLINE Floats widen(const CodesOf<kEncoding>& codes) {
  return each_lane([&](int i) { return decode<kEncoding>(codes.get(i)); });
}

template <Encoding kEncoding>
FLYWEIGHT_INLINE CodesOf<kEncoding> narrow(Floats values) {
  CodesOf<kEncoding> codes{};
  FLYWEIGHT_UNROLL
  for (int i = 0; i < kLanes; ++i) codes.set(i, encode<kEncoding>(values.lane[i]));
  return codes;
}

/// From f32, f16 or bf16.
FLYWEIGHT_INLINE Floats load(const MatrixView& matrix, std::int64_t row, std::int64_t column) {
  if (matrix.encoding == Encoding::kF32)
    return widen<Encoding::kF32>(Codes<4>::at(matrix, row, column));
  const auto codes = Codes<2>::at(matrix, row, column);
  return matrix.encoding == Encoding::kF16 ? widen<Encoding::kF16>(codes)
                                           : widen<Encoding::kBF16>(codes);
}

FLYWEIGHT_INLINE Floats load_int32(const MatrixView& matrix, std::int64_t row,
                                   std::int64_t column) {
  const auto codes = Codes<4>::at(matrix, row, column);
  return each_lane(
      [&](int i) { return static_cast<float>(static_cast<std::int32_t>(codes.get(i))); });
}

/// To f32, f16, bf16, E4M3 or INT8.
FLYWEIGHT_INLINE void store(Floats values, const MutableMatrix& matrix, std::int64_t row,
                            std::int64_t column) {
  if (matrix.encoding == Encoding::kF32) {
    narrow<Encoding::kF32>(values).put(matrix, row, column);
  } else if (matrix.encoding == Encoding::kF16 || matrix.encoding == Encoding::kBF16) {
    (matrix.encoding == Encoding::kF16 ? narrow<Encoding::kF16>(values)
                                       : narrow<Encoding::kBF16>(values))
        .put(matrix, row, column);
  } else {
    (matrix.encoding == Encoding::kInt8 ? narrow<Encoding::kInt8>(values)
                                        : narrow<Encoding::kE4M3>(values))
        .put(matrix, row, column);
  }
}

// What blocks-inl.h asks for. Blocks, and so the runs of bytes within them, start at even
// addresses.

FLYWEIGHT_INLINE std::uint32_t pair_at(const std::uint8_t* data) {
  return *reinterpret_cast<const std::uint16_t*>(data);
}

FLYWEIGHT_INLINE float half_at(const std::uint8_t* data) { return widen_f16(pair_at(data)); }

FLYWEIGHT_INLINE Ints unsigned_bytes(const std::uint8_t* data) {
  return each_lane(
      [&](int i) -> std::int32_t { return pair_at(data + i / 2 * 2) >> i % 2 * 8 & 0xFF; });
}

FLYWEIGHT_INLINE Ints signed_bytes(const std::uint8_t* data) {
  const Ints bytes = unsigned_bytes(data);
  return each_lane([&](int i) { return (bytes.lane[i] ^ 0x80) - 0x80; });
}

FLYWEIGHT_INLINE Ints bits_from(std::uint32_t word) {
  return each_lane([&](int i) -> std::int32_t { return word >> i & 1; });
}

FLYWEIGHT_INLINE Ints field(Ints bytes, int shift, int width) {
  return each_lane([&](int i) { return bytes.lane[i] >> shift & ((1 << width) - 1); });
}

FLYWEIGHT_INLINE Ints join(Ints low, Ints high, int shift) {
  return each_lane([&](int i) { return low.lane[i] | high.lane[i] << shift; });
}

FLYWEIGHT_INLINE Floats affine(Ints codes, float scale, float offset) {
  return each_lane([&](int i) { return fmaf(static_cast<float>(codes.lane[i]), scale, offset); });
}

#include "flyweight/kernels/blocks-inl.h"

}  // namespace flyweight::kernels::cuda
