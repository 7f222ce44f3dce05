#include "flyweight/ops/linear.h"

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>

#include <cmath>

#include "support.h"

namespace flyweight::testing {
namespace {

constexpr double kTolerance = 1e-3;
constexpr double kOutlierTolerance = 4e-3;

/// Both sides of the change from the f32 product to the int16 one.
constexpr std::array<std::int64_t, 2> kTokenCounts{3, 45};

class Linear : public OnEachInstructionSet {
 protected:
  Recipe random_weight(std::int64_t outputs, std::int64_t inputs, Format format) {
    return stored(gaussian({outputs, inputs}, 0.02), format);
  }

  /// f32 gets a scale, or the kernel would leave it to torch.
  static Recipe stored(const at::Tensor& values, Format format) {
    if (format == Format::kF32) return {Weight(values.mul(2), at::full({}, 0.5))};
    return {quantize(Weight(values), Quantization(format))};
  }

  static at::Tensor effective(const Recipe& weight) {
    at::Tensor values = in_f64(weight.base);
    for (const auto& [edit, strength] : weight.steps) {
      values = values.add(edit->patch["up"].to(at::kDouble).mm(edit->patch["down"].to(at::kDouble)),
                          strength);
    }
    return values;
  }

  static at::Tensor expected(const at::Tensor& input, const Recipe& weight,
                             const at::Tensor& bias = {}) {
    return at::linear(input.to(at::kDouble), effective(weight),
                      bias.defined() ? bias.to(at::kDouble) : bias);
  }

  static double error(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias = {}) {
    return relative_error(linear(input, weight, bias), expected(input, weight, bias));
  }

  /// The largest error of any one token, so that a huge token cannot hide the others.
  static double worst_token_error(const at::Tensor& input, const Recipe& weight) {
    const at::Tensor exact = expected(input, weight);
    return linear(input, weight)
        .sub(exact)
        .norm(2, {1})
        .div(exact.norm(2, {1}))
        .max()
        .item<double>();
  }
};
RUN_ON_EACH_INSTRUCTION_SET(Linear);

TEST_P(Linear, MatchesFloat64OnRandomShapesWithBiasAndLowRankTerms) {
  for (int trial = 0; trial < 120; ++trial) {
    const std::int64_t inputs = uniform(1, trial % 2 == 0 ? 100 : 900);
    const std::int64_t outputs = uniform(4, 200);
    Recipe weight =
        random_weight(outputs, inputs, kKernelFormats[trial / 2 % kKernelFormats.size()]);
    for (std::int64_t terms = uniform(0, 3); terms > 0; --terms) {
      const std::int64_t rank = uniform(1, trial % 10 == 0 ? 300 : 40);
      const at::ScalarType type = traits(kKernelFormats[uniform(0, 2)]).code_type;
      weight.steps.push_back(low_rank_step(gaussian({rank, inputs}, 0.1).to(type),
                                           gaussian({outputs, rank}, 0.05).to(type), -0.7));
    }
    const at::Tensor bias = uniform(0, 1) == 0 ? gaussian({outputs}, 0.1) : at::Tensor();
    const at::Tensor input = gaussian({uniform(1, trial % 3 == 0 ? 12 : 140), inputs});
    ASSERT_LT(error(input, weight, bias), kTolerance) << input.sizes() << " by " << outputs;
    ASSERT_LT(relative_error(linear_with_aten(input, weight, bias), expected(input, weight, bias)),
              1e-5);
  }
}

TEST_P(Linear, TakesMoreTokensThanOneRunHolds) {
  EXPECT_LT(worst_token_error(gaussian({3100, 100}), random_weight(36, 100, Format::kFp8E4M3)),
            kTolerance);
}

TEST_P(Linear, TakesAnyRankAndStride) {
  const Recipe weight = random_weight(36, 100, Format::kInt8);
  for (const at::Tensor& input :
       {gaussian({100}), gaussian({2, 3, 7, 100}), gaussian({100, 77}).t(),
        gaussian({40, 200}).slice(1, 0, 200, 2), gaussian({40, 131}).narrow(1, 3, 100),
        gaussian({1, 100}).expand({20, 100}), gaussian({5, 4, 100}).transpose(0, 1)}) {
    const at::Tensor output = linear(input, weight);
    EXPECT_TRUE(output.is_contiguous());
    EXPECT_EQ(output.sizes(), expected(input, weight).sizes());
    EXPECT_LT(error(input, weight), kTolerance) << input.sizes() << input.strides();
  }
}

TEST_P(Linear, TakesEmptyShapes) {
  EXPECT_EQ(linear(gaussian({2, 0, 64}), random_weight(8, 64, Format::kInt8)).sizes(),
            at::IntArrayRef({2, 0, 8}));
  EXPECT_EQ(linear(gaussian({20, 64}), random_weight(0, 64, Format::kInt8)).sizes(),
            at::IntArrayRef({20, 0}));
  const at::Tensor bias = gaussian({8});
  EXPECT_TRUE(same_values(linear(gaussian({20, 0}), random_weight(8, 0, Format::kInt8), bias),
                          bias.expand({20, 8})));
  Recipe rank_zero = random_weight(8, 64, Format::kInt8);
  rank_zero.steps.push_back(low_rank_step(gaussian({0, 64}), gaussian({8, 0}), 1));
  for (const std::int64_t tokens : kTokenCounts) {
    EXPECT_LT(error(gaussian({tokens, 64}), rank_zero), kTolerance);
  }
}

TEST_P(Linear, RowsOfZerosGiveExactZeros) {
  for (const Format format : kKernelFormats) {
    for (const std::int64_t tokens : kTokenCounts) {
      const at::Tensor values = gaussian({50, 300});
      const at::Tensor input = gaussian({tokens, 300});
      values[7].zero_();
      input[1].zero_();
      const at::Tensor output = linear(input, stored(values, format));
      EXPECT_TRUE(output[1].eq(0).all().item<bool>());
      EXPECT_TRUE(output.select(1, 7).eq(0).all().item<bool>());
      EXPECT_LT(error(input, stored(values, format)), kTolerance);
    }
  }
}

TEST_P(Linear, SumsDoNotOverflowWhenInputAndWeightAlign) {
  for (const std::int64_t large : {1, 2, 8, 9, 256}) {  // the peak limits a block, or its norm does
    const at::Tensor row = gaussian({512}, 0.01).add_(0.05).sign_();
    row.slice(0, 0, large).mul_(40);
    const at::Tensor both_signs = row.expand({48, 512}).clone();
    both_signs.slice(0, 0, 48, 2).neg_();
    EXPECT_LT(worst_token_error(both_signs, stored(both_signs, Format::kBF16)), kTolerance)
        << large;
  }
}

TEST_P(Linear, HugeChannelsDoNotDrownTheRest) {
  for (const double size : {30.0, 100.0, 300.0, 1e3, 1e4, 1e5}) {
    for (const double weight_gain : {0.0, 1 / size, 1.0}) {
      for (const std::int64_t channels : {1, 5, 30}) {
        const at::Tensor values = gaussian({64, 520}, 0.02);
        const at::Tensor input = gaussian({45, 520});
        for (std::int64_t i = 0; i < channels; ++i) {
          const std::int64_t channel = channels == 5 ? i * 129 : 200 + i;
          input.select(1, channel)
              .slice(0, 0, 45, 1 + i % 2)
              .mul_(i % 3 == 2 ? std::sqrt(size) : size);
          values.select(1, channel).mul_(weight_gain);
        }
        for (const Format format : {Format::kBF16, Format::kFp8E4M3, Format::kInt8}) {
          ASSERT_LT(worst_token_error(input, stored(values, format)), kOutlierTolerance)
              << channels << " channels of " << size << ", weights times " << weight_gain;
        }
      }
    }
  }
}

TEST_P(Linear, SparseAndHeavyTailedDataStayAccurate) {
  const Recipe weight = random_weight(64, 768, Format::kFp8E4M3);
  EXPECT_LT(worst_token_error(gaussian({45, 768}).sub_(2).relu_(), weight), kTolerance);
  EXPECT_LT(worst_token_error(gaussian({45, 768}, 3).exp_(), weight), kTolerance);
  const at::Tensor spiky = gaussian({64, 768}, 0.02);
  spiky.select(1, 100).mul_(1000);
  EXPECT_LT(error(gaussian({45, 768}), stored(spiky, Format::kBF16)), kTolerance);
}

TEST_P(Linear, MagnitudeDoesNotMatter) {
  for (const double input_size : {1e-30, 0.001, 449.0, 60000.0, 1e30}) {
    for (const double weight_size : {1e-6, 1e3}) {
      const Recipe weight = stored(gaussian({40, 200}, weight_size), Format::kBF16);
      EXPECT_LT(error(gaussian({45, 200}, input_size), weight), kTolerance) << input_size;
    }
  }
  EXPECT_LT(error(gaussian({45, 200}), stored(gaussian({40, 200}, 1e-28), Format::kBF16)),
            kTolerance);
}

TEST_P(Linear, NanAndInfinityPropagateAsInFloat64) {
  const auto check = [&](const at::Tensor& input, const Recipe& weight) {
    const at::Tensor exact = expected(input, weight);
    ASSERT_FALSE(exact.isfinite().all().item<bool>());
    EXPECT_TRUE(linear(input, weight).to(at::kDouble).allclose(exact, 0, 0.01, /*equal_nan=*/true));
  };
  for (const std::int64_t tokens : kTokenCounts) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      const at::Tensor input = gaussian({tokens, 300});
      const at::Tensor values = gaussian({50, 300}, 0.1);
      const at::Tensor bad_input = input.clone();
      bad_input[1][299].fill_(bad);
      for (const Format format : kKernelFormats) check(bad_input, stored(values, format));
      values[49][10].fill_(bad);
      for (const at::ScalarType type : {at::kHalf, at::kBFloat16, at::kFloat8_e5m2})
        check(input, {Weight(values.to(type))});
      if (std::isnan(bad)) check(input, {Weight(values.to(at::kFloat8_e4m3fn))});
    }
  }
}

TEST_P(Linear, SixteenBitInputsAreNoWorseThanInTorch) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t tokens : kTokenCounts) {
      for (const Format format : {Format::kFp8E4M3, Format::kInt8}) {
        const Recipe weight = random_weight(300, 600, format);
        const at::Tensor input = gaussian({tokens, 600}).to(type);
        const at::Tensor in_torch = at::linear(input, in_f64(weight.base).to(type));
        EXPECT_EQ(linear(input, weight).scalar_type(), type);
        EXPECT_LE(error(input, weight), relative_error(in_torch, expected(input, weight)));
      }
    }
  }
}

TEST_P(Linear, ResultsDoNotDependOnThreadsOrOnOtherTokens) {
  const Recipe weight = random_weight(500, 700, Format::kFp8E4M3);
  const at::Tensor input = gaussian({200, 700});
  const at::Tensor output = linear(input, weight);
  const int threads = at::get_num_threads();
  for (const int count : {1, 7, 16, 64}) {
    at::set_num_threads(count);
    EXPECT_TRUE(linear(input, weight).equal(output));
  }
  at::set_num_threads(threads);
  EXPECT_TRUE(linear(input.narrow(0, 31, 50), weight).equal(output.narrow(0, 31, 50)));
}

TEST_P(Linear, WinogradsTrickChangesNoBit) {
  const Recipe weight = random_weight(100, 700, Format::kInt8);
  const at::Tensor input = gaussian({50, 700}, 2).exp_();
  const at::Tensor output = linear(input, weight);
  kernels::use_instruction_set({GetParam().highway_target, !GetParam().winograd});
  EXPECT_TRUE(linear(input, weight).equal(output));
}

TEST_P(Linear, GradientMatchesFloat64) {
  Recipe weight = random_weight(36, 100, Format::kFp8E4M3);
  weight.steps.push_back(low_rank_step(gaussian({4, 100}, 0.1), gaussian({36, 4}, 0.1), 0.5));
  const at::Tensor gradient = gaussian({2, 7, 36});
  EXPECT_LT(relative_error(linear_input_gradient(gradient, weight),
                           gradient.to(at::kDouble).matmul(effective(weight))),
            1e-5);
}

TEST_P(Linear, RefusesShapesThatDoNotFit) {
  const Recipe weight = random_weight(8, 16, Format::kInt8);
  EXPECT_THROW(linear(gaussian({2, 15}), weight), c10::Error);
  EXPECT_THROW(linear(gaussian({2, 16}), weight, gaussian({7})), c10::Error);
  EXPECT_THROW(linear(gaussian({2, 16}).to(at::kLong), weight), c10::Error);
}

}  // namespace
}  // namespace flyweight::testing
