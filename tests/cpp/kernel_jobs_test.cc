// Each kernel that runs on several back ends, on each of them: the CPU, CUDA's code on host
// threads, and a GPU if there is one.

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "emulated_cuda.h"
#include "flyweight/kernels/cuda/geometry.h"
#include "flyweight/ops/fused.h"
#include "flyweight/quant/devices.h"
#include "support.h"

namespace flyweight::testing {
namespace {

namespace cuda = kernels::cuda;

constexpr std::array kTypes{at::kFloat, at::kBFloat16, at::kHalf};
/// Under a vector; part of a warp; a warp in several turns; a block; and not aligned.
constexpr std::array<std::int64_t, 5> kWidths{6, 64, 520, 2304, 1030};

/// Half a step of the type, and room for f32 arithmetic.
double tolerance(at::ScalarType type) {
  return type == at::kBFloat16 ? 4e-3 : type == at::kHalf ? 5e-4 : 2e-6;
}

class Jobs : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda") REQUIRE_GPU();
    for (const kernels::InstructionSet& set : kernels::available_instruction_sets()) {
      if (set.name() == GetParam()) kernels::use_instruction_set(set);
    }
  }
  void TearDown() override {
    kernels::use_instruction_set(kernels::available_instruction_sets().front());
  }

  static at::Device device() { return GetParam() == "cuda" ? kGpu : at::kCPU; }

  template <class Job>
  static void run(const Job& job) {
    if (GetParam() == "emulated") return emulate(job);
    if constexpr (std::is_same_v<Job, cuda::Decode>) {
      run_on_cuda(job, device());
    } else {
      run_on(device(), job);
    }
  }

  at::Tensor gaussian(at::IntArrayRef shape, at::ScalarType type = at::kFloat,
                      double deviation = 1) {
    return at::randn(shape, generator_).mul_(deviation).to(device(), type);
  }

  /// Within a frame that `is_framed` checks.
  static at::Tensor output(std::int64_t rows, std::int64_t columns, at::ScalarType type) {
    return at::full({rows + 2, columns + 32}, 3.0F)
        .to(type)
        .to(device())
        .narrow(0, 1, rows)
        .narrow(1, 16, columns);
  }

  static bool is_framed(const at::Tensor& inner) {
    const at::Tensor whole = f64(at::Tensor(inner._base()));
    whole.narrow(0, 1, inner.size(0)).narrow(1, 16, inner.size(1)).fill_(3);
    return whole.eq(3).all().item<bool>();
  }

  static at::Tensor f64(const at::Tensor& tensor) { return tensor.cpu().to(at::kDouble); }

  static void expect_close(const at::Tensor& actual, const at::Tensor& expected) {
    EXPECT_LT(relative_error(actual.cpu(), expected), tolerance(actual.scalar_type()))
        << actual.sizes() << actual.scalar_type();
    EXPECT_TRUE(is_framed(actual));
  }

  /// A weight of every layout, on the CPU.
  std::vector<Weight> weights(std::int64_t rows) {
    std::vector<Weight> all;
    const auto values = [&](std::int64_t columns) {
      return Weight(gaussian({rows, columns}, at::kFloat, 0.05).cpu());
    };
    for (const FormatTraits& format : all_formats()) {
      if (!format.encoding) continue;
      if (!format.has_blocks()) {
        all.push_back(quantize(values(format.format == Format::kInt8Convrot ? 1280 : 203),
                               Quantization(format.format)));
        continue;
      }
      // Without each byte's second bit, no f16 factor is large or NaN.
      const Layout layout{format.format, {rows, 512}};
      all.emplace_back(
          at::randint(256, layout.codes_shape(), generator_, at::kByte).bitwise_and_(0xBF),
          at::Tensor(), layout);
    }
    for (const std::int64_t columns : {12, 48, 192})
      all.push_back(quantize(values(columns), Quantization(Format::kInt8Convrot)));
    all.push_back(quantize(values(1100), Quantization(Format::kFp8E4M3, Scaling::kRow)));
    all.emplace_back(all.back().codes(),
                     gaussian({kernels::ceil_div(rows, 2), 18}).cpu().mul_(1e-3),
                     Layout{Format::kFp8E4M3, {rows, 1100}, 1, 2, 64});
    return all;
  }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(1);
};

std::vector<std::string> back_ends() {
  std::vector<std::string> names{"emulated", "cuda"};
  for (const kernels::InstructionSet& set : kernels::available_instruction_sets()) {
    if (!set.winograd) names.push_back(set.name());
  }
  return names;
}

/// The CPU has kernels of its own for these, which other tests check. CUDA's must give their bits.
class CudaJobs : public Jobs {};

const auto kName = [](const auto& info) { return info.param; };
INSTANTIATE_TEST_SUITE_P(, Jobs, ::testing::ValuesIn(back_ends()), kName);
INSTANTIATE_TEST_SUITE_P(, CudaJobs, ::testing::Values("emulated", "cuda"), kName);

TEST(Geometry, GivesEveryRowOneTeamThatHoldsItsWidestRotation) {
  for (std::int64_t columns = 1; columns < 5000; ++columns) {
    const std::int64_t rows = columns % 300;
    const cuda::Geometry geometry = cuda::geometry_for({rows, columns});
    const int team = geometry.team_threads;
    ASSERT_TRUE(team == cuda::kBlockThreads ||
                (team <= cuda::kWarpThreads && std::has_single_bit<unsigned>(team)));
    ASSERT_GE(team * cuda::kLanes, std::min(columns, kernels::kMostRotation));
    ASSERT_GE(geometry.blocks() * geometry.rows_in_block(), rows);
    ASSERT_LT((geometry.blocks() - 1) * geometry.rows_in_block(), rows);
  }
  EXPECT_EQ(cuda::geometry_for({7, 0}).blocks(), 0);
  EXPECT_EQ(cuda::warp_mask(45, 8), 0xFF00U);
  EXPECT_EQ(cuda::warp_mask(127, 1), 0x80000000U);
  EXPECT_EQ(cuda::warp_mask(70, 32), 0xFFFFFFFFU);
}

TEST_P(CudaJobs, DecodeEveryCodeAsTorchDoes) {
  for (const Format format :
       {Format::kF16, Format::kBF16, Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8}) {
    const at::Tensor codes = every_code(format).to(device());
    const at::Tensor values = output(1, codes.size(1), at::kFloat);
    run(cuda::Decode{view_of(codes), as_matrix(values)});
    EXPECT_TRUE(same_values(values.cpu(), codes.cpu())) << traits(format).name;
  }
}

TEST_P(CudaJobs, RoundEveryTieAndItsNeighboursAsTorchDoes) {
  for (const Format format :
       {Format::kF16, Format::kBF16, Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8}) {
    const at::Tensor all = every_code(format).to(at::kDouble);
    const at::Tensor grid = std::get<0>(all.masked_select(all.isfinite()).sort());
    const at::Tensor ties = grid.slice(0, 1).add(grid.slice(0, 0, -1)).div(2).to(at::kFloat);
    const at::Tensor special =
        traits(format).quantized() ? at::tensor({NAN, 1e9F, -INFINITY}) : at::tensor({NAN});
    const Weight exact(
        at::cat({ties, ties.nextafter(ties.mul(2)), ties.nextafter(ties.mul(0)), special})
            .view({1, -1}));
    const at::Tensor values = exact.codes().to(device());
    const at::Tensor codes = output(1, values.size(1), traits(format).code_type);
    const at::Tensor sums = at::zeros({4}, device());
    run(kernels::RoundMerged{{view_of(values)},
                             view_of(values),
                             as_matrix(codes),
                             false,
                             0,
                             static_cast<kernels::RoundingSums*>(sums.data_ptr())});
    EXPECT_TRUE(same_values(codes.cpu(), encode_with_aten(exact, format, {}).codes()))
        << traits(format).name;
  }
}

TEST_P(CudaJobs, DecodeEveryLayoutToTheBitsOfTheCpu) {
  std::size_t turn = 0;
  for (const Weight& weight : weights(3)) {
    const at::ScalarType type = kTypes[turn++ % kTypes.size()];
    const Weight there = weight.to(device());
    const at::Tensor values = output(3, weight.shape()[1], type);
    run(cuda::Decode{as_matrix(there).view(), as_matrix(values)});
    EXPECT_TRUE(same_values(values.cpu(), weight.decode(type)))
        << traits(weight.format()).name << weight.shape();
    EXPECT_TRUE(is_framed(values));
  }
}

TEST_P(CudaJobs, MergeToTheBytesOfTheCpu) {
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kRank = 5;
  std::size_t turn = 0;
  for (const Weight& weight : weights(kRows)) {
    const Format format = kKernelFormats[turn++ % kKernelFormats.size()];
    const std::int64_t columns = weight.shape()[1];
    const at::Tensor up = gaussian({kRows, kRank}, at::kFloat, 0.03);
    const at::Tensor down = gaussian(
        {kRank, kernels::round_up(columns, kernels::MergedValues::kDownPadding)}, at::kFloat, 0.03);
    down.slice(1, columns).zero_();
    const auto merged_on = [&](at::Device place, const auto& start) {
      const Weight base = weight.to(place);
      const std::array factors{up.to(place), down.to(place)};
      const kernels::MergedValues exact{as_matrix(base).view(), kRank, factors[0].data_ptr<float>(),
                                        factors[1].data_ptr<float>()};
      const at::Tensor peaks = at::zeros({kRows}, place);
      start(kernels::MeasureMerged{exact, peaks.data_ptr<float>()});
      const Weight result(
          kernel_output(base.shape(), traits(format).code_type, place),
          traits(format).quantized() ? scales_for_peaks(peaks, format) : at::Tensor());
      const at::Tensor sums = at::zeros({kRows, 4}, place);
      start(kernels::RoundMerged{exact, exact.start, as_matrix(result), true, 7,
                                 static_cast<kernels::RoundingSums*>(sums.data_ptr())});
      return std::tuple(peaks.cpu(), result.codes().cpu(), sums.cpu());
    };
    const auto [peaks, codes, sums] = merged_on(device(), [](const auto& job) { run(job); });
    const auto [cpu_peaks, cpu_codes, cpu_sums] =
        merged_on(at::kCPU, [](const auto& job) { run_on(at::kCPU, job); });
    EXPECT_TRUE(peaks.equal(cpu_peaks) && same_values(codes, cpu_codes))
        << traits(weight.format()).name << " to " << traits(format).name;
    EXPECT_TRUE(
        sums.sub(cpu_sums).abs().le(cpu_sums.abs().amax(1, true).mul(1e-4)).all().item<bool>())
        << sums << cpu_sums;
  }
}

TEST_P(Jobs, RoundEachTokenToItsOwnScale) {
  for (const auto& [columns, rotation] : {std::pair{6, 1}, {1030, 1}, {48, 16}, {1280, 256}}) {
    for (const Format format : {Format::kFp8E4M3, Format::kInt8}) {
      const at::Tensor sizes =
          at::tensor({1e-3F, 449.0F, 60000.0F, 0.0F, NAN, INFINITY}).view({-1, 1});
      const at::Tensor input =
          gaussian({6, columns}).cpu().tanh_().mul_(sizes).to(device(), at::kBFloat16);
      const at::Tensor codes = output(6, columns, traits(format).code_type);
      const at::Tensor scales = at::zeros({6}, device());
      run(kernels::RowJob(kernels::RoundTokens{
          view_of(input), {as_matrix(codes), scales.data_ptr<float>(), rotation}}));

      const at::Tensor exact =
          f64(decode_with_aten(Weight(input.cpu()).rotated(rotation), at::kFloat)).narrow(0, 0, 4);
      const at::Tensor steps = f64(scales).narrow(0, 0, 4).unsqueeze(1);
      const at::Tensor wanted = exact.div(steps);
      const at::Tensor half_step = format == Format::kInt8
                                       ? wanted.mul(0).add_(0.5)
                                       : wanted.abs().div_(16).clamp_min_(0x1p-10);
      EXPECT_TRUE(
          f64(codes).narrow(0, 0, 4).sub(wanted).abs().le(half_step.mul(1.001)).all().item<bool>())
          << columns;
      EXPECT_TRUE(f64(codes)
                      .narrow(0, 0, 3)
                      .abs()
                      .amax(1)
                      .eq(traits(format).largest_code)
                      .all()
                      .item<bool>());
      EXPECT_FALSE(scales.narrow(0, 4, 2).isfinite().any().item<bool>());
      EXPECT_TRUE(is_framed(codes));
    }
  }
}

TEST_P(Jobs, FinishAProduct) {
  for (std::size_t i = 0; i < 2 * kWidths.size(); ++i) {
    const std::int64_t width = kWidths[i % kWidths.size()];
    const at::ScalarType type = kTypes[i % kTypes.size()];
    const bool integer = i % 2 == 0;
    const at::Tensor product = gaussian({5, width}, integer ? at::kInt : at::kBFloat16, 1e7);
    const at::Tensor token_scales = gaussian({5}, at::kFloat, 1e-3);
    const at::Tensor weight_scales = gaussian({1, i % 4 < 2 ? width : 1}, at::kFloat, 1e-4);
    const at::Tensor bias = gaussian({1, width}, type);
    const at::Tensor result = output(5, width, type).copy_(gaussian({5, width}));
    const at::Tensor expected = f64(product)
                                    .mul(f64(token_scales).unsqueeze(1))
                                    .mul(f64(weight_scales))
                                    .add(f64(bias))
                                    .add(f64(result));
    run(kernels::RowJob(
        kernels::FinishProduct{view_of(integer ? product.view(at::kFloat) : product), integer,
                               token_scales.data_ptr<float>(), view_of(weight_scales),
                               view_of(bias), view_of(result), as_matrix(result)}));
    expect_close(result, expected);
  }
}

TEST_P(Jobs, NormalizeAndRoundInOnePass) {
  for (std::size_t i = 0; i < 2 * kWidths.size(); ++i) {
    const std::int64_t width = kWidths[i % kWidths.size()];
    const at::ScalarType type = kTypes[i % kTypes.size()];
    const bool centres = i % 2 == 0;
    const at::Tensor input = gaussian({5, width}, type, 30).add_(50);
    const at::Tensor scale = gaussian({1, width}, type);
    const at::Tensor shift = gaussian({1, width}, type);
    const at::Tensor result = output(5, width, type);
    const RoundedInput rounded(input, {at::kChar});
    run(kernels::RowJob(kernels::Normalize{view_of(input), centres, 1e-6F, view_of(scale), 1,
                                           view_of(shift), as_matrix(result), rounded.view()}));

    const at::Tensor x = f64(input);
    const at::Tensor normal = centres ? at::layer_norm(x, {width}, {}, {}, 1e-6)
                                      : x.div(x.square().mean(1, true).add(1e-6).sqrt());
    expect_close(result, normal.mul(f64(scale).add(1)).add(f64(shift)));
    const at::Tensor codes = f64(result).div(f64(rounded.scales()).unsqueeze(1));
    EXPECT_LT(f64(rounded.codes()).narrow(0, 0, 5).sub(codes).abs().max().item<double>(), 0.5001);
  }
}

TEST_P(Jobs, ActivateBehindAPrefix) {
  for (std::size_t i = 0; i < 2 * kWidths.size(); ++i) {
    const std::int64_t width = kWidths[i % kWidths.size()];
    const std::int64_t prefix_width = kWidths[(i + 1) % kWidths.size()];
    const at::ScalarType type = kTypes[i % kTypes.size()];
    const at::Tensor input = gaussian({3, width}, type, i % 2 == 0 ? 2 : 300);
    const at::Tensor prefix = gaussian({3, prefix_width}, type);
    const at::Tensor gate = gaussian({3, width}, type);
    const at::Tensor affine = gaussian({2, 1, width});
    const at::Tensor result = output(3, prefix_width + width, type);
    const RoundedInput rounded(result, {at::kChar});
    run(kernels::RowJob(kernels::Activate{view_of(prefix), view_of(input), view_of(affine[0]),
                                          view_of(affine[1]), static_cast<float>(kTanhGelu.linear),
                                          static_cast<float>(kTanhGelu.cubic), view_of(gate),
                                          as_matrix(result), rounded.view()}));
    const at::Tensor x = f64(input).mul(f64(affine[0])).add(f64(affine[1]));
    expect_close(result, at::cat({f64(prefix), at::gelu(x, "tanh").mul(f64(gate))}, 1));
    const at::Tensor codes = f64(result).div(f64(rounded.scales()).unsqueeze(1));
    EXPECT_LT(f64(rounded.codes()).narrow(0, 0, 3).sub(codes).abs().max().item<double>(), 0.5001);
  }
}

TEST_P(Jobs, TurnHeadsAsComplexNumbersTurn) {
  for (const std::int64_t width : {2, 36, 128}) {
    for (const at::ScalarType type : kTypes) {
      const at::Tensor input = gaussian({7, 3 * width}, type, 5);
      const at::Tensor weight = gaussian({1, width}, type);
      const at::Tensor angles = f64(gaussian({7, width / 2}, at::kFloat, 10));
      const Turns turns = Turns::by(angles, device());
      const at::Tensor result = output(7, 3 * width, type);
      run(kernels::RowJob(kernels::TurnHeads{view_of(input), view_of(weight), 1e-6F,
                                             view_of(turns.cosines), view_of(turns.sines),
                                             as_matrix(result)}));

      const at::Tensor x = f64(input).view({7, 3, width});
      const at::Tensor normal = x.div(x.square().mean(2, true).add(1e-6).sqrt()).mul(f64(weight));
      const at::Tensor turn = at::polar(angles.mul(0).add(1), angles).unsqueeze(1);
      expect_close(
          result,
          at::view_as_real(at::view_as_complex(normal.view({7, 3, -1, 2})).mul(turn)).flatten(1));
    }
  }
}

TEST_P(Jobs, AddAGatedUpdate) {
  for (std::size_t i = 0; i < kWidths.size(); ++i) {
    const at::ScalarType type = kTypes[i % kTypes.size()];
    const at::Tensor update = gaussian({5, kWidths[i]}, type);
    const at::Tensor gate = gaussian({1, kWidths[i]}, type);
    const at::Tensor state = output(5, kWidths[i], type).copy_(gaussian({5, kWidths[i]}));
    const at::Tensor expected = f64(state).addcmul(f64(gate), f64(update));
    run(kernels::RowJob(
        kernels::AddGated{view_of(state), view_of(gate), view_of(update), as_matrix(state)}));
    expect_close(state, expected);
  }
}

TEST(Fused, GivesTheSameWhereThereAreNoKernels) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const at::Tensor matrices = at::randn({3, 9, 40}, generator);
  const at::Tensor vectors = at::randn({2, 40}, generator);
  const Turns turns = Turns::by(at::randn({9, 10}, generator), at::kCPU);
  const auto results = [&](at::ScalarType type) {  // f64 has no kernels
    const at::Tensor m = matrices.to(type).clone();
    const at::Tensor v = vectors.to(type);
    std::vector all{normalize(m[0], {.scale_offset = 1}, v[0], v[1]).values(),
                    normalize(m[0], {.centres = false}, v[0], {}).values(),
                    activate(m[0], kTanhGelu, {m[1], m[2], v[0], v[1]}).values()};
    normalize_and_turn(m[0], v[0].narrow(0, 0, 20), 1e-6, turns, m[1]);
    add_gated(m[2], v[0], m[0], m[2]);
    normalize_and_turn(m[1], {}, 0, turns, m[1]);
    all.insert(all.end(), {m[1], m[2]});
    return at::cat(all, 1);
  };
  EXPECT_TRUE(results(at::kFloat).to(at::kDouble).allclose(results(at::kDouble), 1e-5, 1e-5));
}

}  // namespace
}  // namespace flyweight::testing
