// One codec per encoding: stored codes to f32 vectors and back. Compiled once per instruction set.

#if defined(FLYWEIGHT_CODEC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLYWEIGHT_CODEC_INL_H
#undef FLYWEIGHT_CODEC_INL_H
#else
#define FLYWEIGHT_CODEC_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "flyweight/kernels/matrix.h"

#define FLYWEIGHT_INLINE HWY_INLINE

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

using F32 = hn::ScalableTag<float>;
using I32 = hn::RebindToSigned<F32>;
using I16 = hn::Repartition<std::int16_t, F32>;
using Floats = hn::Vec<F32>;
using Ints = hn::Vec<I32>;
using Shorts = hn::Vec<I16>;

constexpr int64_t kLanes = hn::MaxLanes(F32());

/// Consecutive values of a row. Two vectors, so that 8- and 16-bit codes fill a whole register.
struct Chunk {
  Floats low, high;
};
constexpr int64_t kChunkValues = 2 * kLanes;

HWY_INLINE Floats splat(float value) { return hn::Set(F32(), value); }
HWY_INLINE Ints splat(std::int32_t value) { return hn::Set(I32(), value); }
HWY_INLINE Ints bits_of(Floats values) { return hn::BitCast(I32(), values); }
HWY_INLINE Floats floats_of(Ints bits) { return hn::BitCast(F32(), bits); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(F32(), values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(F32(), values)); }
HWY_INLINE hn::Mask<I32> is_nan(Floats values) {
  return hn::Gt(bits_of(hn::Abs(values)), splat(0x7F800000));
}

/// A lane of T for each lane of D.
template <class T, class D>
HWY_INLINE auto load_as(const std::byte* data, D /*lanes*/) {
  return hn::LoadU(hn::Rebind<T, D>(), reinterpret_cast<const T*>(data));
}

/// Stores lanes that already lie in the range of T.
template <class T>
HWY_INLINE void store_as(Ints codes, std::byte* data) {
  const hn::Rebind<T, I32> narrow;
  hn::StoreU(hn::DemoteTo(narrow, codes), narrow, reinterpret_cast<T*>(data));
}

template <class HalfVector>
HWY_INLINE Floats widen_f16(HalfVector half) {
#if HWY_TARGET == HWY_SSSE3  // Highway's emulation mishandles infinity and NaN
  const Ints bits = hn::PromoteTo(I32(), hn::BitCast(hn::Rebind<std::uint16_t, F32>(), half));
  const Ints magnitude = hn::And(bits, splat(0x7FFF));
  const Ints shifted = hn::ShiftLeft<13>(magnitude);
  Ints wide = hn::Add(shifted, splat((127 - 15) << 23));
  wide = hn::IfThenElse(hn::Lt(magnitude, splat(0x400)),
                        bits_of(hn::Mul(hn::ConvertTo(F32(), magnitude), splat(0x1p-24F))), wide);
  wide = hn::IfThenElse(hn::Gt(magnitude, splat(0x7BFF)), hn::Or(shifted, splat(0x7F800000)), wide);
  return floats_of(hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
#else
  return hn::PromoteTo(F32(), hn::BitCast(hn::Rebind<hwy::float16_t, F32>(), half));
#endif
}

HWY_INLINE Chunk widen_f16_chunk(Shorts bits) {
  const hn::Half<I16> half;
  return {widen_f16(hn::LowerHalf(half, bits)), widen_f16(hn::UpperHalf(half, bits))};
}

/// Rounds to the nearest small float, ties to even. Magnitudes from 2^(bias + 1) up are the
/// caller's to clamp.
template <int kExponentBits, int kMantissaBits>
HWY_INLINE Ints round_to_small_float(Floats values) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr int kWidth = kExponentBits + kMantissaBits;
  const Floats magnitude = hn::Abs(values);
  const Ints bits = bits_of(magnitude);
  const Ints odd = hn::And(hn::ShiftRight<kDropped>(bits), splat(1));
  const Ints rebias_and_round = splat((1 << (kDropped - 1)) - 1 - ((127 - kBias) << 23));
  const Ints normal = hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, odd), rebias_and_round));
  // Adding a float whose last place is one subnormal step makes the adder do the rounding.
  const Ints anchor = splat((127 - kBias + kDropped + 1) << 23);
  const Ints subnormal = hn::Sub(bits_of(hn::Add(magnitude, floats_of(anchor))), anchor);
  Ints code = hn::IfThenElse(hn::Lt(bits, splat((128 - kBias) << 23)), subnormal, normal);
  code = hn::IfThenElse(is_nan(values), splat((1 << kWidth) - 1), code);
  return hn::Or(code, hn::And(hn::ShiftRight<31>(bits_of(values)), splat(1 << kWidth)));
}

/// Limits magnitudes and lets NaN through.
HWY_INLINE Floats saturate(Floats values, float limit) {
  return hn::IfThenElse(hn::Gt(hn::Abs(values), splat(limit)), hn::CopySign(splat(limit), values),
                        values);
}

// A codec also has:
//   load    a chunk whose values, times kGain, are the codes' values
//   store   one vector, rounded to nearest
//   widen   one vector of a wide encoding
template <Encoding kEncoding>
struct CodecOf {
  static constexpr Grid kGrid = grid_of(kEncoding);
  static constexpr float kLargest = kGrid.largest;
  static constexpr int64_t kBytes = block_size(kEncoding).bytes;
};

struct F32Codec : CodecOf<Encoding::kF32> {
  static constexpr float kGain = 1;
  static HWY_INLINE Floats widen(const std::byte* data) { return load_as<float>(data, F32()); }
  static HWY_INLINE Chunk load(const std::byte* data) {
    return {widen(data), widen(data + kLanes * kBytes)};
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    hn::StoreU(values, F32(), reinterpret_cast<float*>(data));
  }
};

struct F16Codec : CodecOf<Encoding::kF16> {
  static constexpr float kGain = 1;
  static HWY_INLINE Floats widen(const std::byte* data) {
    return widen_f16(load_as<std::int16_t>(data, F32()));
  }
  static HWY_INLINE Chunk load(const std::byte* data) {
    return {widen(data), widen(data + kLanes * kBytes)};
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    store_as<std::uint16_t>(round_to_small_float<5, 10>(saturate(values, 0x1p16F)), data);
  }
};

struct BF16Codec : CodecOf<Encoding::kBF16> {
  static constexpr float kGain = 1;
  static HWY_INLINE Floats widen(const std::byte* data) {
    return floats_of(hn::ShiftLeft<16>(hn::PromoteTo(I32(), load_as<std::uint16_t>(data, F32()))));
  }
  static HWY_INLINE Chunk load(const std::byte* data) {
    return {widen(data), widen(data + kLanes * kBytes)};
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    const Ints bits = bits_of(values);
    const Ints odd = hn::And(hn::ShiftRight<16>(bits), splat(1));
    const Ints rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), splat(0x7FFF)));
    store_as<std::int16_t>(hn::IfThenElse(is_nan(values), splat(0x7FC0), rounded), data);
  }
};

/// Shifted under the sign of an f16, an E4M3 code is its own value over 256, subnormals included.
struct E4M3Codec : CodecOf<Encoding::kE4M3> {
  static constexpr float kGain = 256;
  static HWY_INLINE Chunk load(const std::byte* data) {
    const Shorts bits = hn::ShiftLeft<7>(hn::PromoteTo(I16(), load_as<std::int8_t>(data, I16())));
    // Bit 14 now repeats the sign. Adding one to the code flips it only for NaN, so the XOR
    // clears it for numbers and completes an all-ones exponent for NaN.
    const Shorts next = hn::Add(bits, hn::Set(I16(), 0x80));
    return widen_f16_chunk(hn::Xor(bits, hn::And(next, hn::Set(I16(), 0x4000))));
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    store_as<std::uint8_t>(round_to_small_float<4, 3>(saturate(values, kLargest)), data);
  }
};

/// An E5M2 code is the high byte of an f16.
struct E5M2Codec : CodecOf<Encoding::kE5M2> {
  static constexpr float kGain = 1;
  static HWY_INLINE Chunk load(const std::byte* data) {
    return widen_f16_chunk(
        hn::ShiftLeft<8>(hn::PromoteTo(I16(), load_as<std::int8_t>(data, I16()))));
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    store_as<std::uint8_t>(round_to_small_float<5, 2>(saturate(values, kLargest)), data);
  }
};

struct Int8Codec : CodecOf<Encoding::kInt8> {
  static constexpr float kGain = 1;
  static HWY_INLINE Floats widen(const std::byte* data) {
    return hn::ConvertTo(F32(), hn::PromoteTo(I32(), load_as<std::int8_t>(data, F32())));
  }
  static HWY_INLINE Chunk load(const std::byte* data) {
    return {widen(data), widen(data + kLanes)};
  }
  static HWY_INLINE void store(Floats values, std::byte* data) {
    const Ints codes = hn::NearestInt(saturate(values, kLargest));
    store_as<std::int8_t>(hn::IfThenZeroElse(is_nan(values), codes), data);
  }
};

/// Calls `body` with the codec of an encoding that has no blocks.
template <class Body>
HWY_INLINE void with_codec(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::kF32: return body(F32Codec());
    case Encoding::kF16: return body(F16Codec());
    case Encoding::kBF16: return body(BF16Codec());
    case Encoding::kE4M3: return body(E4M3Codec());
    case Encoding::kE5M2: return body(E5M2Codec());
    default: return body(Int8Codec());
  }
}

/// Stands for a codec where a matrix is packed, and is read through `unpack`.
struct Packed {
  static constexpr int64_t kRunValues = 1024;
};

/// Decodes `count` values of any matrix's row, from a multiple of 256 on, and pads them to a chunk.
void unpack(const MatrixView& matrix, int64_t row, int64_t first, int64_t count, float* values);

/// The product of one row of blocks with aligned values.
float dot_blocks(const MatrixView& matrix, int64_t row, const float* values);

/// Calls `body` with what reads this matrix: its codec, or Packed.
template <class Body>
HWY_INLINE void with_reader(const MatrixView& matrix, const Body& body) {
  if (matrix.is_packed()) return body(Packed());
  with_codec(matrix.encoding, body);
}

/// What a row's chunks must be multiplied by to give its values.
template <class Reader>
HWY_INLINE float gain_of(const MatrixView& matrix, int64_t row) {
  if constexpr (std::is_same_v<Reader, Packed>) {
    return 1;
  } else {
    return matrix.scale(row) * Reader::kGain;
  }
}

/// The last, partial chunk of a row, padded with zeros. Reads nothing past the row.
template <class Codec>
HWY_NOINLINE Chunk load_partial(const std::byte* data, int64_t count) {
  std::byte padded[kChunkValues * Codec::kBytes] = {};
  std::memcpy(padded, data, count * Codec::kBytes);
  return Codec::load(padded);
}

/// Calls `body(offset, chunk)` over `count` values of a row from column `first` on.
template <class Codec, class Body>
HWY_INLINE void for_each_chunk(const std::byte* row, int64_t first, int64_t count,
                               const Body& body) {
  const std::byte* data = row + first * Codec::kBytes;
  int64_t offset = 0;
  for (; offset + kChunkValues <= count; offset += kChunkValues) {
    body(offset, Codec::load(data + offset * Codec::kBytes));
  }
  if (offset < count) {
    body(offset, load_partial<Codec>(data + offset * Codec::kBytes, count - offset));
  }
}

/// The same for any matrix.
template <class Reader, class Body>
HWY_INLINE void for_each_chunk(const MatrixView& matrix, int64_t row, int64_t first, int64_t count,
                               const Body& body) {
  if constexpr (std::is_same_v<Reader, Packed>) {
    HWY_ALIGN float values[Packed::kRunValues];
    for (int64_t start = 0; start < count; start += Packed::kRunValues) {
      const int64_t run = std::min(Packed::kRunValues, count - start);
      unpack(matrix, row, first + start, run, values);
      for (int64_t i = 0; i < run; i += kChunkValues) {
        body(start + i, Chunk{hn::Load(F32(), values + i), hn::Load(F32(), values + i + kLanes)});
      }
    }
  } else {
    for_each_chunk<Reader>(matrix.row(row), first, count, body);
  }
}

/// Stores as many lanes as fit in a row of `columns` values, from `column` on.
template <class Codec>
HWY_INLINE void store_within(Floats values, std::byte* row, int64_t column, int64_t columns) {
  if (HWY_LIKELY(column + kLanes <= columns)) {
    Codec::store(values, row + column * Codec::kBytes);
  } else if (column < columns) {
    std::byte padded[kLanes * Codec::kBytes];
    Codec::store(values, padded);
    std::memcpy(row + column * Codec::kBytes, padded, (columns - column) * Codec::kBytes);
  }
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
