// Decodes packed matrices: blocks, tiles and rotations.

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/unpack.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {
namespace {

FLYWEIGHT_INLINE float half_at(const std::uint8_t* data) {
  std::int16_t bits = 0;
  std::memcpy(&bits, data, sizeof(bits));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return _cvtsh_ss(bits);  // a whole vector would take a multiplier's turn
#else
  return hn::GetLane(widen_f16(hn::Set(hn::Rebind<std::int16_t, F32>(), bits)));
#endif
}

FLYWEIGHT_INLINE Ints unsigned_bytes(const std::uint8_t* data) {
  return hn::PromoteTo(I32(), hn::LoadU(hn::Rebind<std::uint8_t, F32>(), data));
}

FLYWEIGHT_INLINE Ints signed_bytes(const std::uint8_t* data) {
  return hn::PromoteTo(I32(),
                       load_as<std::int8_t>(reinterpret_cast<const std::byte*>(data), F32()));
}

FLYWEIGHT_INLINE Ints bits_from(std::uint32_t word) {
  const std::uint8_t bytes[8] = {static_cast<std::uint8_t>(word),
                                 static_cast<std::uint8_t>(word >> 8)};
  return hn::IfThenElseZero(hn::LoadMaskBits(I32(), bytes), splat(1));
}

FLYWEIGHT_INLINE Ints field(Ints bytes, int shift, int width) {
  const Ints shifted = shift == 0 ? bytes : hn::ShiftRightSame(bytes, shift);
  return shift + width == 8 ? shifted : hn::And(shifted, splat((1 << width) - 1));
}

FLYWEIGHT_INLINE Ints join(Ints low, Ints high, int shift) {
  return hn::Or(low, hn::ShiftLeftSame(high, shift));
}

FLYWEIGHT_INLINE Floats affine(Ints codes, float scale, float offset) {
  return hn::MulAdd(hn::ConvertTo(F32(), codes), splat(scale), splat(offset));
}

#include "flyweight/kernels/blocks-inl.h"

template <Encoding kEncoding>
HWY_NOINLINE void decode_blocks(const std::byte* HWY_RESTRICT data, int64_t count,
                                float* HWY_RESTRICT values) {
  constexpr BlockSize kSize = block_size(kEncoding);
  const auto* block = reinterpret_cast<const std::uint8_t*>(data);
  for (int64_t first = 0; first < count; first += kSize.values, block += kSize.bytes) {
    HWY_UNROLL(16)
    for (int i = 0; i < kSize.values; i += kLanes) {
      hn::Store(block_values<kEncoding>(block, i), F32(), values + first + i);
    }
  }
}

template <Encoding kEncoding>
HWY_NOINLINE float dot_blocks_of(const std::byte* data, int64_t count, const float* values) {
  constexpr BlockSize kSize = block_size(kEncoding);
  constexpr int64_t kAheadBytes = 4096;
  const auto* block = reinterpret_cast<const std::uint8_t*>(data);
  Floats sums[4] = {splat(0.0F), splat(0.0F), splat(0.0F), splat(0.0F)};
  for (int64_t first = 0; first < count; first += kSize.values, block += kSize.bytes) {
    for (int byte = 0; byte < kSize.bytes; byte += 64)
      __builtin_prefetch(block + byte + kAheadBytes);
    HWY_UNROLL(16)
    for (int i = 0; i < kSize.values; i += kLanes) {
      // The sums take turns, so that no addition waits for the one before.
      const Floats sum = hn::MulAdd(block_values<kEncoding>(block, i),
                                    hn::Load(F32(), values + first + i), sums[0]);
      sums[0] = sums[1];
      sums[1] = sums[2];
      sums[2] = sums[3];
      sums[3] = sum;
    }
  }
  return sum_of(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
}

template <class Codec>
HWY_NOINLINE void decode_scaled(const MatrixView& matrix, int64_t row, int64_t first, int64_t count,
                                float* values) {
  for_each_chunk<Codec>(matrix.row(row), first, count, [&](int64_t offset, const Chunk& chunk) {
    hn::Store(chunk.low, F32(), values + offset);
    hn::Store(chunk.high, F32(), values + offset + kLanes);
  });
  const int64_t width = matrix.tile_columns == 0 ? matrix.columns : matrix.tile_columns;
  for (int64_t offset = 0; offset < count;) {
    const Floats gain = splat(matrix.scale(row, first + offset) * Codec::kGain);
    for (const int64_t end = std::min(count, offset + width - (first + offset) % width);
         offset < end; offset += kLanes) {
      hn::Store(hn::Mul(hn::Load(F32(), values + offset), gain), F32(), values + offset);
    }
  }
}

/// One base-4 digit of the rotation: y[i] = x[i] + x[i ^ s] + x[i ^ 2s] − x[i ^ 3s], halved.
template <int kStride>
HWY_INLINE void rotate_digit(float* values, int64_t count) {
  constexpr int64_t kVectors = std::max<int64_t>(1, 4 * kStride / kLanes);
  for (int64_t first = 0; first < count; first += kVectors * kLanes) {
    Floats x[kVectors];
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) x[v] = hn::Load(F32(), values + first + v * kLanes);
    const auto partner = [&](int v, int distance) __attribute__((always_inline)) {
      const Floats whole = x[v ^ distance / kLanes];
      if (distance % kLanes == 0) return whole;
      const Ints lanes = hn::Xor(hn::Iota(I32(), 0), splat(static_cast<int>(distance % kLanes)));
      return hn::TableLookupLanes(whole, hn::IndicesFromVec(F32(), lanes));
    };
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      const Floats y = hn::Add(hn::Add(x[v], partner(v, kStride)),
                               hn::Sub(partner(v, 2 * kStride), partner(v, 3 * kStride)));
      hn::Store(hn::Mul(y, splat(0.5F)), F32(), values + first + v * kLanes);
    }
  }
}

}  // namespace

float dot_blocks(const MatrixView& matrix, int64_t row, const float* values) {
  float sum = 0;
  with_encoding<Encoding::kQ8_0>(matrix.encoding, [&](auto encoding) {
    sum = dot_blocks_of<encoding>(matrix.row(row), matrix.columns, values);
  });
  return sum;
}

void unpack(const MatrixView& matrix, int64_t row, int64_t first, int64_t count, float* values) {
  if (has_blocks(matrix.encoding)) {
    with_encoding<Encoding::kQ8_0>(matrix.encoding, [&](auto encoding) {
      decode_blocks<encoding>(matrix.row(row) + bytes_for(encoding, first), count, values);
    });
  } else {
    with_codec(matrix.encoding, [&]<class Codec>(Codec) {
      decode_scaled<Codec>(matrix, row, first, count, values);
    });
  }
  static_assert(kMostRotation == 4 * 64);
  if (matrix.rotation > 1) rotate_digit<1>(values, count);
  if (matrix.rotation > 4) rotate_digit<4>(values, count);
  if (matrix.rotation > 16) rotate_digit<16>(values, count);
  if (matrix.rotation > 64) rotate_digit<64>(values, count);
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
