#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "support.h"

namespace flyweight::testing {
namespace {

using Codec = OnEachInstructionSet;
RUN_ON_EACH_INSTRUCTION_SET(Codec);

/// An FP8 value from the definition of its fields.
double fp8_value(int code, Format format) {
  const int mantissa_bits = format == Format::kFp8E4M3 ? 3 : 2;
  const int bias = format == Format::kFp8E4M3 ? 7 : 15;
  const int exponent = (code & 0x7F) >> mantissa_bits;
  const double fraction = std::ldexp(code & ((1 << mantissa_bits) - 1), -mantissa_bits);
  const double sign = code < 0x80 ? 1 : -1;
  if (format == Format::kFp8E4M3 && (code & 0x7F) == 0x7F) return NAN;
  if (format == Format::kFp8E5M2 && exponent == 31) return fraction == 0 ? sign * INFINITY : NAN;
  return sign * (exponent == 0 ? std::ldexp(fraction, 1 - bias)
                               : std::ldexp(1 + fraction, exponent - bias));
}

TEST_P(Codec, DecodesEveryFp8CodeAsDefined) {
  for (const Format format : {Format::kFp8E4M3, Format::kFp8E5M2}) {
    std::vector<double> expected(256);
    for (int code = 0; code < 256; ++code) expected[code] = fp8_value(code, format);
    for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
      EXPECT_TRUE(same_values(Weight(every_code(format)).decode(type)[0], at::tensor(expected)))
          << traits(format).name << type;
    }
  }
}

TEST_P(Codec, DecodesEveryOtherCodeAsTorchDoes) {
  for (const Format format : {Format::kF16, Format::kBF16, Format::kInt8}) {
    EXPECT_TRUE(same_values(Weight(every_code(format)).decode(at::kFloat), every_code(format)))
        << traits(format).name;
  }
}

TEST_P(Codec, RoundsEveryTieAndItsNeighboursAsTorchDoes) {
  for (const Format format :
       {Format::kF16, Format::kBF16, Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8}) {
    const at::Tensor all = every_code(format).to(at::kDouble);
    const at::Tensor grid = std::get<0>(all.masked_select(all.isfinite()).sort());
    const at::Tensor ties = grid.slice(0, 1).add(grid.slice(0, 0, -1)).div(2).to(at::kFloat);
    const at::Tensor special = at::tensor({INFINITY, -INFINITY, NAN, 3.4e38F, -3.4e38F, 1e-45F});
    const Weight values(at::cat({ties, ties.nextafter(ties.mul(2)), ties.nextafter(ties.mul(0)),
                                 grid.to(at::kFloat), special})
                            .view({1, -1}));
    EXPECT_TRUE(same_values(encode(values, format, {}).codes(),
                            encode_with_aten(values, format, {}).codes()))
        << traits(format).name;
  }
}

TEST_P(Codec, SaturatesInsteadOfOverflowing) {
  const Weight huge(at::tensor({1e6F, -INFINITY}).view({1, 2}));
  EXPECT_TRUE(same_values(encode(huge, Format::kFp8E4M3, {}).codes()[0], at::tensor({448, -448})));
  EXPECT_TRUE(
      same_values(encode(huge, Format::kFp8E5M2, {}).codes()[0], at::tensor({57344, -57344})));
  EXPECT_TRUE(same_values(encode(huge, Format::kInt8, {}).codes()[0], at::tensor({127, -127})));
  EXPECT_TRUE(same_values(encode(huge, Format::kF16, {}).codes()[0], at::tensor({65504, -65504})));
}

TEST_P(Codec, QuantizesAnyShapeAsTheAtenPathDoes) {
  for (int trial = 0; trial < 60; ++trial) {
    const Format format = kKernelFormats[uniform(3, 5)];
    const Quantization target(format, uniform(0, 1) == 0 ? Scaling::kRow : Scaling::kTensor);
    const at::Tensor values =
        gaussian({uniform(0, 70), uniform(0, 40), uniform(1, 9)}, std::pow(10, uniform(-8, 8)));
    const Weight source(values.to(traits(kKernelFormats[uniform(0, 1) * 2]).code_type));
    const Weight fast = quantize(source, target);
    const Weight reference =
        encode_with_aten(source, format, choose_scales_with_aten(source, target));
    ASSERT_TRUE(same_values(fast.codes(), reference.codes())) << values.sizes();
    ASSERT_TRUE(same_values(fast.scales(), reference.scales())) << values.sizes();
    ASSERT_TRUE(same_values(fast.decode(at::kFloat), in_f64(fast).to(at::kFloat)));
    ASSERT_TRUE(same_values(fast.decode(at::kBFloat16), decode_with_aten(fast, at::kBFloat16)));
  }
}

TEST_P(Codec, ScalingKeepsTheErrorTheSameAtEverySize) {
  for (const double deviation : {1e-20, 0.001, 0.02, 1e4}) {
    const at::Tensor values = gaussian({64, 3072}, deviation);
    const auto error = [&](Format format) {
      return relative_error(in_f64(quantize(Weight(values), Quantization(format))),
                            values.to(at::kDouble));
    };
    EXPECT_NEAR(error(Format::kFp8E4M3), 0.0265, 0.001);
    EXPECT_NEAR(error(Format::kFp8E5M2), 0.053, 0.002);
    EXPECT_NEAR(error(Format::kInt8), 0.0085, 0.001);
  }
}

TEST_P(Codec, ZerosStayZerosAndNanStaysNan) {
  const at::Tensor values = gaussian({4, 37});
  values[0].zero_();
  values[1][5].fill_(NAN);
  values[2][36].fill_(INFINITY);
  for (const Format format : {Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8}) {
    const at::Tensor decoded =
        quantize(Weight(values), Quantization(format, Scaling::kRow)).decode(at::kFloat);
    EXPECT_TRUE(decoded[0].eq(0).all().item<bool>());
    EXPECT_TRUE(decoded[1][5].isnan().item<bool>());
    EXPECT_FLOAT_EQ(decoded[2][36].item<float>(),
                    values[2].slice(0, 0, 36).abs().max().item<float>());
    EXPECT_TRUE(decoded[3].isfinite().all().item<bool>());
  }
  EXPECT_TRUE(is_finite(Weight(values.slice(0, 3))));
  EXPECT_FALSE(is_finite(Weight(values.slice(0, 2))));
  EXPECT_FALSE(is_finite(Weight(values.slice(0, 0, 2))));
}

}  // namespace
}  // namespace flyweight::testing
