#pragma once

#include <cstdint>

namespace flyweight::kernels {

// The random bits of stochastic rounding are a hash of the element's place, so that they do not
// depend on threads, vector width or device.

constexpr std::uint32_t kMixFirst = 0x7FEB352DU;
constexpr std::uint32_t kMixSecond = 0x846CA68BU;

/// Twelve bits leave a margin at both ends, so a value that is on the grid never moves.
constexpr int kRandomBits = 12;

/// Two rounds of multiply and shift. Its high bits are the well-mixed ones.
constexpr std::uint32_t mix_bits(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * kMixFirst;
  return (bits ^ (bits >> 15)) * kMixSecond;
}

constexpr std::uint32_t row_key(std::uint32_t seed, std::int64_t row) {
  return mix_bits(seed + mix_bits(static_cast<std::uint32_t>(row)));
}

/// In (0, 1).
constexpr float random_fraction(std::uint32_t key_of_row, std::int64_t column) {
  const std::uint32_t bits = mix_bits(key_of_row + static_cast<std::uint32_t>(column));
  return (static_cast<float>(bits >> (32 - kRandomBits)) + 0.5F) / (1 << kRandomBits);
}

}  // namespace flyweight::kernels
