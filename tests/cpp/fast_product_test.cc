#include "flyweight/ops/fast_product.h"

#include <ATen/ops/linear.h>

#include "flyweight/ops/linear.h"
#include "support.h"

namespace flyweight::testing {
namespace {

/// Against float64 on the dequantized weights: what rounding Gaussian tokens to 8 bits gives.
double tolerance(Format format) { return traits(format).code_type == at::kChar ? 1.2e-2 : 3.5e-2; }

constexpr std::array kEightBit{Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8,
                               Format::kInt8Convrot};

/// The CPU runs the same ATen calls as a GPU, whether or not they are fast there.
class FastProduct : public ::testing::TestWithParam<at::Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda()) REQUIRE_GPU();
  }

  at::Tensor gaussian(at::IntArrayRef shape, double deviation = 1) {
    return at::randn(shape, generator_).mul_(deviation).to(GetParam());
  }

  /// Nullopt if the GPU has no tensor cores for it.
  std::optional<Recipe> weight_in(Quantization storage) {
    const Weight weight =
        quantize(Weight(gaussian({96, 256}, 0.002).cpu()), storage).to(GetParam());
    if (GetParam().is_cuda() &&
        fast_product_obstacle(weight, at::kFloat, 1, DeviceFacts::of(GetParam())))
      return std::nullopt;
    return Recipe{weight};
  }

  static at::Tensor f64(const at::Tensor& tensor) { return tensor.cpu().to(at::kDouble); }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(1);
};

INSTANTIATE_TEST_SUITE_P(, FastProduct, ::testing::Values(at::Device(at::kCPU), kGpu),
                         [](const auto& info) {
                           return c10::DeviceTypeName(info.param.type(), true);
                         });

TEST_P(FastProduct, MatchesFloat64OnTinyAndHugeInputsOfAnyRank) {
  for (const Format format : kEightBit) {
    for (const Scaling scaling : {Scaling::kTensor, Scaling::kRow}) {
      const std::optional<Recipe> weight = weight_in(Quantization(format, scaling));
      if (!weight) continue;
      const at::Tensor values = f64(decode_with_aten(weight->base, at::kFloat));
      for (const double size : {0.001, 449.0, 60000.0}) {
        for (const auto& [type, shape] : {std::pair{at::kFloat, at::DimVector{256}},
                                          {at::kBFloat16, {77, 256}},
                                          {at::kHalf, {2, 3, 3, 256}}}) {
          at::Tensor input = gaussian(shape);
          input = input.mul_(size).div_(input.abs().max().div(size)).to(type);
          const at::Tensor bias = gaussian({96}, size * 0.003).to(type);
          const at::Tensor output = linear_in_eight_bits(input, *weight, bias);
          EXPECT_EQ(output.scalar_type(), type);
          EXPECT_LT(relative_error(output.cpu(), at::linear(f64(input), values, f64(bias))),
                    tolerance(format))
              << traits(format).name << " " << size << " " << type;
        }
      }
    }
  }
}

TEST_P(FastProduct, AdaptersSeeTheUnroundedInputAndNoScale) {
  for (const Format format : kEightBit) {
    std::optional<Recipe> weight = weight_in(Quantization(format));
    if (!weight) continue;
    const at::Tensor input = gaussian({40, 256});
    const at::Tensor without = linear_in_eight_bits(input, *weight);
    at::Tensor delta = f64(without).zero_();
    for (const double strength : {0.7, -0.3}) {
      const at::Tensor down = gaussian({8, 256}, 0.02);
      const at::Tensor up = gaussian({96, 8}, 0.02);
      weight->steps.push_back(low_rank_step(down, up, strength));
      delta.add_(at::linear(f64(input), f64(up).mm(f64(down))), strength);
    }
    EXPECT_LT(relative_error(linear_in_eight_bits(input, *weight).sub(without).cpu(), delta), 1e-5)
        << traits(format).name;
  }
}

TEST_P(FastProduct, ATokenDependsOnNoOtherAndNanStaysInItsOwn) {
  for (const Format format : kEightBit) {
    const std::optional<Recipe> weight = weight_in(Quantization(format));
    if (!weight) continue;
    const at::Tensor input = gaussian({33, 256});
    input[1].mul_(1e4);
    input[2][5].fill_(NAN);
    input[3][7].fill_(INFINITY);
    input[4].zero_();
    const at::Tensor output = linear_in_eight_bits(input, *weight).cpu();
    EXPECT_LT(relative_error(linear_in_eight_bits(input[0], *weight).cpu(), f64(output[0])), 1e-3);
    EXPECT_FALSE(output.narrow(0, 2, 2).isfinite().any().item<bool>());
    EXPECT_TRUE(output[4].eq(0).all().item<bool>() &&
                output.slice(0, 5).isfinite().all().item<bool>());
  }
}

TEST(FastProductObstacle, StatesTheHardwaresRules) {
  const auto obstacle = [](Format format, at::DimVector shape, DeviceFacts device,
                           std::int64_t tokens = 1000) {
    const Weight weight =
        outline(Layout{Format::kF32, std::move(shape)}.as(format), traits(format).default_scaling);
    return std::string(
        fast_product_obstacle(weight, at::kBFloat16, tokens, device).value_or("none"));
  };
  const auto gpu = [](int capability) { return DeviceFacts{at::kCUDA, capability}; };
  const DeviceFacts vnni{at::kCPU, 0, true};
  const std::vector<std::pair<std::string, std::string>> cases{
      {obstacle(Format::kFp8E4M3, {3072, 64}, gpu(90), 1), "none"},
      {obstacle(Format::kFp8E5M2, {3072, 3072}, gpu(89)), "none"},
      {obstacle(Format::kInt8Convrot, {3072, 3072}, gpu(75), 1), "none"},
      {obstacle(Format::kInt8, {48, 3072}, gpu(86)), "none"},
      {obstacle(Format::kInt8, {3072, 3072}, vnni), "none"},
      {obstacle(Format::kFp8E4M3, {3072, 3072}, gpu(86)), "no FP8 tensor cores"},
      {obstacle(Format::kFp8E4M3, {3072, 100}, gpu(90)), "multiples of 16"},
      {obstacle(Format::kInt8, {36, 3072}, gpu(90)), "multiples of 16"},
      {obstacle(Format::kInt8, {48, 3072}, gpu(75)), "multiple of 32"},
      {obstacle(Format::kInt8, {64, 64}, gpu(0)), "without kernels"},
      {obstacle(Format::kInt8, {64, 1 << 18}, gpu(90)), "overflow"},
      {obstacle(Format::kInt8, {64, 64}, gpu(90), 0), "empty"},
      {obstacle(Format::kBF16, {64, 64}, gpu(90)), "not FP8 or INT8"},
      {obstacle(Format::kQ8_0, {64, 64}, gpu(90)), "not FP8 or INT8"},
      {obstacle(Format::kInt8, {64, 64}, {at::kMPS}), "only CUDA and the CPU"},
      {obstacle(Format::kFp8E4M3, {3072, 3072}, vnni), "no FP8 products"},
      {obstacle(Format::kInt8, {3072, 3072}, {at::kCPU}), "no faster"},
      {obstacle(Format::kInt8, {3072, 3072}, vnni, 1), "precise product is faster"},
  };
  for (const auto& [found, expected] : cases)
    EXPECT_NE(found.find(expected), std::string::npos) << found << " is not " << expected;

  Layout marked{Format::kFp8E4M3, {64, 64}};
  marked.wants_precise_products = true;
  EXPECT_TRUE(fast_product_obstacle(outline(marked, Scaling::kTensor), at::kHalf, 64, gpu(90)));
  EXPECT_TRUE(fast_product_obstacle(outline({Format::kInt8, {64, 64}, 1, 32, 32}, Scaling::kTile),
                                    at::kHalf, 64, gpu(90)));
  EXPECT_TRUE(fast_product_obstacle(outline({Format::kInt8, {64, 64}}, Scaling::kRow), at::kDouble,
                                    64, gpu(90)));
}

}  // namespace
}  // namespace flyweight::testing
