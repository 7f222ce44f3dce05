#include "flyweight/adapters/merge.h"

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>

#include <cmath>

#include "flyweight/kernels/random_bits.h"
#include "support.h"

namespace flyweight::testing {
namespace {

class Merge : public OnEachInstructionSet {
 protected:
  /// Gaussian weights with a rank-16 delta of `share` times their size.
  Recipe adapted(Format format, double share) {
    Recipe recipe{quantize(Weight(gaussian({700, 517}, 0.02)), Quantization(format))};
    recipe.steps.push_back(
        low_rank_step(gaussian({16, 517}, 0.25), gaussian({700, 16}, 0.02), share));
    return recipe;
  }

  static at::Tensor delta_of(const Recipe& recipe) {
    const auto& [edit, strength] = recipe.steps.front();
    return edit->patch["up"].to(at::kDouble).mm(edit->patch["down"].to(at::kDouble)).mul(strength);
  }
};
RUN_ON_EACH_INSTRUCTION_SET(Merge);

TEST_P(Merge, ReportsWhatFloat64Measures) {
  for (const Format format :
       {Format::kBF16, Format::kF16, Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8}) {
    for (const Rounding rounding : {Rounding::kNearest, Rounding::kStochastic}) {
      const Recipe recipe = adapted(format, 0.03);
      const auto [weight, quality] = merge(recipe, "layer", {std::nullopt, rounding});
      const at::Tensor delta = delta_of(recipe);
      const at::Tensor change = in_f64(weight).sub(in_f64(recipe.base));
      EXPECT_EQ(weight.format(), format);
      EXPECT_NEAR(quality.kept(), change.mul(delta).sum().div(delta.square().sum()).item<double>(),
                  1e-3);
      EXPECT_NEAR(quality.noise(), relative_error(change, delta), 1e-3);
      if (rounding == Rounding::kStochastic) {
        EXPECT_NEAR(quality.kept(), 1, 0.02) << traits(format).name;
      }
    }
  }
}

TEST_P(Merge, StochasticRoundingFollowsItsFormula) {
  const Weight base(gaussian({40, 100}, 30).round_().clamp_(-100, 100).to(at::kChar),
                    at::full({}, 0.5));
  const at::Tensor down = gaussian({1, 100}, 8).round_().div_(16);  // exact in f32
  Recipe recipe{base};
  recipe.steps.push_back(low_rank_step(down, at::full({40, 1}, 1.0), 1));
  const at::Tensor codes = merge(recipe, "").weight.codes();
  constexpr std::uint32_t kHashOfEmptyName = 2166136261U;
  const at::Tensor exact = base.codes().to(at::kDouble).add(down, 2);
  for (int row = 0; row < 40; ++row) {
    for (int column = 0; column < 100; ++column) {
      const double value = exact[row][column].item<double>();
      const double fraction =
          kernels::random_fraction(kernels::row_key(kHashOfEmptyName, row), column);
      ASSERT_EQ(codes[row][column].item<double>(),
                std::copysign(std::floor(std::abs(value) + fraction), value));
    }
  }
}

TEST_P(Merge, GivesTheSameBytesOnAnyThreadCount) {
  const Recipe recipe = adapted(Format::kFp8E4M3, 0.01);
  const at::Tensor bytes = merge(recipe, "layer").weight.codes().view(at::kByte);
  const int threads = at::get_num_threads();
  for (const int count : {1, 3, 16}) {
    at::set_num_threads(count);
    EXPECT_TRUE(merge(recipe, "layer").weight.codes().view(at::kByte).equal(bytes)) << count;
  }
  at::set_num_threads(threads);
  EXPECT_FALSE(merge(recipe, "another").weight.codes().view(at::kByte).equal(bytes));
}

TEST_P(Merge, LeavesUntouchedValuesAndScalesAlone) {
  for (const Format format : {Format::kBF16, Format::kF16, Format::kFp8E4M3, Format::kInt8}) {
    const Recipe recipe = adapted(format, 0.01);
    recipe.steps.front().edit->patch["up"].zero_();
    EXPECT_TRUE(same_values(in_f64(merge(recipe, "layer").weight), in_f64(recipe.base)));
  }
}

TEST_P(Merge, WidensOnlyTheScalesThatWouldClip) {
  const Recipe recipe = adapted(Format::kInt8, 3);
  recipe.steps.front().edit->patch["up"].slice(0, 1).zero_();
  const Weight merged = merge(recipe, "layer").weight;
  EXPECT_GT(merged.scales()[0].item<float>(), 1.5 * recipe.base.scales()[0].item<float>());
  EXPECT_TRUE(merged.scales().slice(0, 1).equal(recipe.base.scales().slice(0, 1)));
  EXPECT_LT(relative_error(in_f64(merged)[0], in_f64(recipe.base).add(delta_of(recipe))[0]), 0.02);
}

TEST_P(Merge, GivesALayerOfZerosAScaleThatSuitsItsDelta) {
  Recipe recipe = adapted(Format::kInt8, 1);
  recipe.base = quantize(Weight(gaussian(recipe.shape, 0)), Quantization(Format::kInt8));
  EXPECT_LT(relative_error(in_f64(merge(recipe, "layer").weight), delta_of(recipe)), 0.02);
}

TEST_P(Merge, RoundsToNearestIntoAFinerGrid) {
  const Recipe recipe = adapted(Format::kFp8E4M3, 0.01);
  const Weight merged = merge(recipe, "layer", {Quantization(Format::kBF16), std::nullopt}).weight;
  const at::Tensor nearest = in_f64(recipe.base).add(delta_of(recipe)).to(at::kBFloat16);
  // Only ties, as f32 sees them, may fall the other way.
  EXPECT_LT(merged.codes().ne(nearest).sum().item<int>(), nearest.numel() / 10000);
}

TEST_P(Merge, RefusesValuesThatTheFormatCannotHold) {
  EXPECT_THROW(merge(adapted(Format::kF16, 1e8), "layer"), c10::ValueError);
}

}  // namespace
}  // namespace flyweight::testing
