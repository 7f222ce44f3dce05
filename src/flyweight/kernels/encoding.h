#pragma once

#include <cstdint>
#include <type_traits>

namespace flyweight::kernels {

/// How values are stored. E4M3 is the "fn" variant: no infinity, largest value 448. From kQ8_0 on
/// they are GGUF's blocks, which hold their own scales and can only be read.
enum class Encoding : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kE4M3,
  kE5M2,
  kInt8,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
};

constexpr Encoding kLastEncoding = Encoding::kQ6_K;

/// The least run of values that is stored on its own.
struct BlockSize {
  int values;
  int bytes;
};

constexpr BlockSize block_size(Encoding encoding) {
  switch (encoding) {
    case Encoding::kF32: return {1, 4};
    case Encoding::kF16:
    case Encoding::kBF16: return {1, 2};
    case Encoding::kE4M3:
    case Encoding::kE5M2:
    case Encoding::kInt8: return {1, 1};
    case Encoding::kQ8_0: return {32, 34};
    case Encoding::kQ4_0: return {32, 18};
    case Encoding::kQ4_1: return {32, 20};
    case Encoding::kQ5_0: return {32, 22};
    case Encoding::kQ5_1: return {32, 24};
    case Encoding::kQ2_K: return {256, 84};
    case Encoding::kQ3_K: return {256, 110};
    case Encoding::kQ4_K: return {256, 144};
    case Encoding::kQ5_K: return {256, 176};
    case Encoding::kQ6_K: return {256, 210};
  }
  return {};
}

constexpr bool has_blocks(Encoding encoding) { return encoding >= Encoding::kQ8_0; }

/// The size of `values`, which are whole blocks.
constexpr std::int64_t bytes_for(Encoding encoding, std::int64_t values) {
  return values / block_size(encoding).values * block_size(encoding).bytes;
}

/// The values that an encoding without blocks can hold.
struct Grid {
  float relative_step;  ///< their spacing, relative to the power of two below
  float least_step;
  float largest;
};

constexpr Grid grid_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kF32: return {0x1p-23F, 0x1p-126F, 0x1.FFFFFEp127F};
    case Encoding::kF16: return {0x1p-10F, 0x1p-24F, 65504};
    case Encoding::kBF16: return {0x1p-7F, 0x1p-126F, 0x1.FEp127F};
    case Encoding::kE4M3: return {0x1p-3F, 0x1p-9F, 448};
    case Encoding::kE5M2: return {0x1p-2F, 0x1p-16F, 57344};
    default: return {0, 1, 127};
  }
}

template <Encoding kEncoding>
using EncodingTag = std::integral_constant<Encoding, kEncoding>;

/// Calls `body` with the encoding as a constant, if it lies from `kFirst` to `kLast`.
template <Encoding kFirst, Encoding kLast = kLastEncoding, class Body>
constexpr void with_encoding(Encoding encoding, const Body& body) {
  if (encoding == kFirst) return body(EncodingTag<kFirst>());
  if constexpr (kFirst != kLast) {
    with_encoding<static_cast<Encoding>(static_cast<int>(kFirst) + 1), kLast>(encoding, body);
  }
}

}  // namespace flyweight::kernels
