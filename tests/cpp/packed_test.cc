// Blocks, tiles and rotations, against their definitions written plainly.

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>

#include <cmath>
#include <cstring>

#include "flyweight/ops/linear.h"
#include "support.h"

namespace flyweight::testing {
namespace {

using Bytes = const std::uint8_t*;

double half(Bytes bytes) {
  return c10::Half(static_cast<std::uint16_t>(bytes[0] | bytes[1] << 8), c10::Half::from_bits());
}

int bit(Bytes bytes, int i) { return bytes[i / 8] >> i % 8 & 1; }
int nibble(Bytes qs, int i) { return i < 16 ? qs[i] & 15 : qs[i - 16] >> 4; }
int two_bits(Bytes qs, int i) { return qs[i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3; }
int as_signed(std::uint8_t byte) { return byte < 128 ? byte : byte - 256; }

double q2_k(Bytes block, int i) {
  const int factors = block[i / 16];
  return half(block + 80) * (factors & 15) * two_bits(block + 16, i) -
         half(block + 82) * (factors >> 4);
}

double q3_k(Bytes block, int i) {
  const Bytes p = block + 96;
  const int j = i / 16;
  const int scale = (p[j % 8] >> j / 8 * 4 & 15) + 16 * (p[8 + j % 4] >> j / 4 * 2 & 3) - 32;
  return half(block + 108) * scale *
         (two_bits(block + 32, i) + 4 * bit(block + i % 32, i / 32) - 4);
}

double q4_k_or_q5_k(Bytes block, Bytes qs, int i, int fifth_bit) {
  const Bytes p = block + 4;
  const int j = i / 32;
  const int scale = j < 4 ? p[j] & 63 : (p[j + 4] & 15) + 16 * (p[j - 4] >> 6);
  const int least = j < 4 ? p[j + 4] & 63 : (p[j + 4] >> 4) + 16 * (p[j] >> 6);
  const int code = (qs[i / 64 * 32 + i % 32] >> j % 2 * 4 & 15) + 16 * fifth_bit;
  return half(block) * scale * code - half(block + 2) * least;
}

double q6_k(Bytes block, int i) {
  const int g = i % 128 / 32;
  const int low = block[i / 128 * 64 + g % 2 * 32 + i % 32] >> g / 2 * 4 & 15;
  return half(block + 208) * as_signed(block[192 + i / 16]) *
         (low + 16 * two_bits(block + 128, i) - 32);
}

struct BlockType {
  Format format;
  std::int64_t values, bytes;
  std::vector<int> factor_offsets;
  double (*value)(Bytes block, int i);
};

const std::vector<BlockType> kBlockTypes{
    {Format::kQ8_0, 32, 34, {0}, [](Bytes b, int i) { return half(b) * as_signed(b[2 + i]); }},
    {Format::kQ4_0, 32, 18, {0}, [](Bytes b, int i) { return half(b) * (nibble(b + 2, i) - 8); }},
    {Format::kQ4_1,
     32,
     20,
     {0, 2},
     [](Bytes b, int i) { return half(b) * nibble(b + 4, i) + half(b + 2); }},
    {Format::kQ5_0,
     32,
     22,
     {0},
     [](Bytes b, int i) { return half(b) * (nibble(b + 6, i) + 16 * bit(b + 2, i) - 16); }},
    {Format::kQ5_1,
     32,
     24,
     {0, 2},
     [](Bytes b, int i) {
       return half(b) * (nibble(b + 8, i) + 16 * bit(b + 4, i)) + half(b + 2);
     }},
    {Format::kQ2_K, 256, 84, {80, 82}, q2_k},
    {Format::kQ3_K, 256, 110, {108}, q3_k},
    {Format::kQ4_K, 256, 144, {0, 2}, [](Bytes b, int i) { return q4_k_or_q5_k(b, b + 16, i, 0); }},
    {Format::kQ5_K,
     256,
     176,
     {0, 2},
     [](Bytes b, int i) { return q4_k_or_q5_k(b, b + 48, i, bit(b + 16 + i % 32, i / 32)); }},
    {Format::kQ6_K, 256, 210, {208}, q6_k},
};

/// A matrix of doubles with `value(row, column)` in each place.
template <class Value>
at::Tensor tabulate(std::int64_t rows, std::int64_t columns, const Value& value) {
  at::Tensor matrix = at::empty({rows, columns}, at::kDouble);
  auto* next = matrix.data_ptr<double>();
  for (std::int64_t i = 0; i < rows * columns; ++i) next[i] = value(i / columns, i % columns);
  return matrix;
}

at::Tensor regular_hadamard(std::int64_t order) {
  return tabulate(order, order, [&](std::int64_t i, std::int64_t j) {
    double entry = 1 / std::sqrt(order);
    for (; i + j > 0; i /= 4, j /= 4) entry *= i % 4 + j % 4 == 3 ? -1 : 1;
    return entry;
  });
}

class Packed : public OnEachInstructionSet {
 protected:
  /// Decoding, and both kinds of product, with and without a low-rank term.
  void check(const Weight& weight, const at::Tensor& values) {
    SCOPED_TRACE(c10::str(traits(weight.format()).name, " ", weight.shape()));
    EXPECT_LT(relative_error(weight.decode(at::kFloat), values), 1e-6);
    EXPECT_LT(relative_error(weight.decode(at::kBFloat16), values), 4e-3);
    EXPECT_LT(relative_error(decode_with_aten(weight, at::kFloat), values), 1e-6);
    const at::Tensor down = gaussian({5, values.size(1)}, values.std().item<double>());
    const at::Tensor up = gaussian({values.size(0), 5}, 0.3);
    const at::Tensor adapted = values.add(up.to(at::kDouble).mm(down.to(at::kDouble)), 0.5);
    for (const std::int64_t tokens : {1, 7, 40}) {
      const at::Tensor input = gaussian({tokens, values.size(1)});
      const at::Tensor exact = input.to(at::kDouble);
      EXPECT_LT(relative_error(linear(input, {weight}), at::linear(exact, values)), 1e-3) << tokens;
      EXPECT_LT(relative_error(linear(input, {weight, {low_rank_step(down, up, 0.5)}}),
                               at::linear(exact, adapted)),
                1e-3)
          << tokens;
    }
  }

  void check_blocks(const BlockType& type, std::int64_t rows, std::int64_t columns, double factor) {
    const Layout layout{type.format, {rows, columns}};
    const std::int64_t bytes = rows * columns / type.values * type.bytes;
    // At an odd address, as in a file.
    const at::Tensor codes = at::empty({bytes + 1}, at::kByte).narrow(0, 1, bytes);
    auto* data = codes.data_ptr<std::uint8_t>();
    for (std::int64_t i = 0; i < bytes; ++i) data[i] = uniform(0, 255);
    for (std::int64_t block = 0; block < bytes; block += type.bytes) {
      for (const int offset : type.factor_offsets) {
        const c10::Half value(
            static_cast<float>(static_cast<double>(uniform(-1000, 1000)) * factor));
        std::memcpy(data + block + offset, &value.x, sizeof(value.x));
      }
    }
    check(Weight(codes.view(layout.codes_shape()), {}, layout),
          tabulate(rows, columns, [&](std::int64_t row, std::int64_t column) {
            const std::int64_t i = row * columns + column;
            return type.value(data + i / type.values * type.bytes,
                              static_cast<int>(i % type.values));
          }));
  }

  at::Tensor random_codes(std::int64_t rows, std::int64_t columns, Format format) {
    return gaussian({rows, columns}, 50).clamp(-128, 127).to(traits(format).code_type);
  }
};
RUN_ON_EACH_INSTRUCTION_SET(Packed);

TEST_P(Packed, Blocks) {
  for (const BlockType& type : kBlockTypes) {
    check_blocks(type, 13, type.values, 1e-6);
    check_blocks(type, 37, type.values == 32 ? 35 * 32 : 5 * 256, 1e-6);
  }
}

TEST_P(Packed, BlocksWhoseFactorsAreSubnormalOrHuge) {
  for (const BlockType& type : kBlockTypes) {
    for (const double factor : {1e-8, 60.0}) check_blocks(type, 9, 2 * type.values, factor);
  }
}

TEST_P(Packed, BlocksThatStraddleRows) {
  for (const BlockType& type : kBlockTypes) check_blocks(type, 32, 40, 1e-6);
}

TEST_P(Packed, RaggedTilesAndGroupsWithinRows) {
  for (const Format format : {Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8, Format::kBF16}) {
    for (const auto& tile : {std::pair(16, 16), {48, 48}, {128, 128}, {1, 32}, {1, 528}}) {
      Layout layout{format, {uniform(20, 140), uniform(20, 1200)}};
      std::tie(layout.tile_rows, layout.tile_columns) = tile;
      const at::Tensor codes = random_codes(layout.shape[0], layout.shape[1], format);
      const at::Tensor scales = gaussian({kernels::ceil_div(layout.shape[0], tile.first),
                                          kernels::ceil_div(layout.shape[1], tile.second)});
      const auto scale = scales.accessor<float, 2>();
      const at::Tensor spread = tabulate(codes.size(0), codes.size(1), [&](auto row, auto column) {
        return scale[row / tile.first][column / tile.second];
      });
      check(Weight(codes, scales, layout), codes.to(at::kDouble).mul(spread));
    }
  }
}

TEST_P(Packed, Rotations) {
  for (const std::int32_t group : {4, 16, 64, 256, 1024}) {
    const at::Tensor hadamard = regular_hadamard(group);
    for (const std::int64_t groups : {1, 3, 1100 / group + 1}) {
      const at::Tensor codes = random_codes(21, groups * group, Format::kInt8);
      const at::Tensor scales = gaussian({21, 1}, 1e-3);
      const at::Tensor unrotated = codes.to(at::kDouble).mul(scales);
      check(Weight(codes, scales, {Format::kInt8Convrot, at::DimVector(codes.sizes()), group}),
            unrotated.view({-1, group}).mm(hadamard).view(codes.sizes()));
    }
  }
}

TEST_P(Packed, QuantizingToConvrotRoundsTheRotatedValues) {
  for (const auto& [columns, group] : {std::pair(20, 4), {48, 16}, {320, 64}, {1280, 256}}) {
    const at::Tensor values = gaussian({11, columns});
    const Weight weight = quantize(Weight(values), Quantization(Format::kInt8Convrot));
    ASSERT_EQ(weight.layout().rotation, group);
    const at::Tensor rotated =
        values.to(at::kDouble).view({-1, group}).mm(regular_hadamard(group)).view(values.sizes());
    const at::Tensor steps = rotated.abs().amax(1, /*keepdim=*/true).div(127);
    EXPECT_LT(in_f64(weight).sub(rotated).div(steps).abs().max().item<double>(), 0.501);
  }
}

}  // namespace
}  // namespace flyweight::testing
