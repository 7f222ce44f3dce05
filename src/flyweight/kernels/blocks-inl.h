// GGUF's block encodings, written once for every back end. Include it inside a namespace that has
// vectors `Ints` and `Floats` of at most 16 lanes, FLYWEIGHT_INLINE, and:
//
//   half_at(p)                    the f16 at p
//   unsigned_bytes(p), signed_bytes(p)   a byte for each lane
//   bits_from(word)               lane i is bit i of the word
//   field(ints, shift, width)     (ints >> shift) & (2^width - 1)
//   join(low, high, shift)        low | high << shift
//   affine(ints, scale, offset)   ints * scale + offset; the product is always exact
//
// `block_values(block, i)` gives the vector that starts at the block's value i.

using BlockBytes = const std::uint8_t*;

/// Of 32 values in 16 bytes, the first half are the low nibbles.
FLYWEIGHT_INLINE Ints nibbles_of_32(BlockBytes nibbles, int i) {
  return field(unsigned_bytes(nibbles + i % 16), i / 16 * 4, 4);
}

/// Four bytes of top bits, then the nibbles.
FLYWEIGHT_INLINE Ints five_bits_of_32(BlockBytes bits, int i) {
  const std::uint32_t top = bits[i / 16 * 2] | bits[i / 16 * 2 + 1] << 8;
  return join(nibbles_of_32(bits + 4, i), bits_from(top >> i % 16), 4);
}

/// Each byte holds four values that lie 32 apart.
FLYWEIGHT_INLINE Ints two_bits_of_256(BlockBytes bits, int i) {
  return field(unsigned_bytes(bits + i / 128 * 32 + i % 32), i % 128 / 32 * 2, 2);
}

FLYWEIGHT_INLINE Ints nibbles_of_256(BlockBytes nibbles, int i) {
  return field(unsigned_bytes(nibbles + i / 64 * 32 + i % 32), i / 32 % 2 * 4, 4);
}

FLYWEIGHT_INLINE Ints one_bit_of_256(BlockBytes bits, int i) {
  return field(unsigned_bytes(bits + i % 32), i / 32, 1);
}

FLYWEIGHT_INLINE Floats centred(Ints codes, float scale, int centre) {
  return affine(codes, scale, scale * static_cast<float>(-centre));
}

/// Two f16 factors, then a six-bit scale and minimum for each 32 values, in twelve bytes.
FLYWEIGHT_INLINE Floats with_six_bit_scales(BlockBytes block, int i, Ints codes) {
  const BlockBytes packed = block + 4;
  const int j = i / 32;
  const int scale = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) | packed[j - 4] >> 6 << 4;
  const int least = j < 4 ? packed[j + 4] & 63 : packed[j + 4] >> 4 | packed[j] >> 6 << 4;
  return affine(codes, half_at(block) * static_cast<float>(scale),
                -half_at(block + 2) * static_cast<float>(least));
}

template <Encoding kEncoding>
FLYWEIGHT_INLINE Floats block_values(BlockBytes block, int i) {
  if constexpr (kEncoding == Encoding::kQ8_0) {
    return affine(signed_bytes(block + 2 + i), half_at(block), 0);
  } else if constexpr (kEncoding == Encoding::kQ4_0) {
    return centred(nibbles_of_32(block + 2, i), half_at(block), 8);
  } else if constexpr (kEncoding == Encoding::kQ4_1) {
    return affine(nibbles_of_32(block + 4, i), half_at(block), half_at(block + 2));
  } else if constexpr (kEncoding == Encoding::kQ5_0) {
    return centred(five_bits_of_32(block + 2, i), half_at(block), 16);
  } else if constexpr (kEncoding == Encoding::kQ5_1) {
    return affine(five_bits_of_32(block + 4, i), half_at(block), half_at(block + 2));
  } else if constexpr (kEncoding == Encoding::kQ2_K) {
    const int both = block[i / 16];
    return affine(two_bits_of_256(block + 16, i),
                  half_at(block + 80) * static_cast<float>(both & 15),
                  -half_at(block + 82) * static_cast<float>(both >> 4));
  } else if constexpr (kEncoding == Encoding::kQ3_K) {
    const BlockBytes packed = block + 96;
    const int j = i / 16;
    const int scale = (packed[j % 8] >> j / 8 * 4 & 15) | (packed[8 + j % 4] >> j / 4 * 2 & 3) << 4;
    return centred(join(two_bits_of_256(block + 32, i), one_bit_of_256(block, i), 2),
                   half_at(block + 108) * static_cast<float>(scale - 32), 4);
  } else if constexpr (kEncoding == Encoding::kQ4_K) {
    return with_six_bit_scales(block, i, nibbles_of_256(block + 16, i));
  } else if constexpr (kEncoding == Encoding::kQ5_K) {
    return with_six_bit_scales(
        block, i, join(nibbles_of_256(block + 48, i), one_bit_of_256(block + 16, i), 4));
  } else {
    static_assert(kEncoding == Encoding::kQ6_K);
    const Ints low = field(unsigned_bytes(block + i / 128 * 64 + i % 64), i % 128 / 64 * 4, 4);
    const auto scale = static_cast<std::int8_t>(block[192 + i / 16]);
    return centred(join(low, two_bits_of_256(block + 128, i), 4),
                   half_at(block + 208) * static_cast<float>(scale), 32);
  }
}
