#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/adapters/recipe.h"
#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/quant/devices.h"
#include "flyweight/quant/quantize.h"

namespace flyweight::testing {

inline constexpr std::array kKernelFormats{Format::kF32,     Format::kF16,     Format::kBF16,
                                           Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8};

/// Runs each test once for every instruction set that the processor has, with the same data.
class OnEachInstructionSet : public ::testing::TestWithParam<kernels::InstructionSet> {
 protected:
  void SetUp() override { kernels::use_instruction_set(GetParam()); }
  void TearDown() override {
    kernels::use_instruction_set(kernels::available_instruction_sets().front());
  }

  at::Tensor gaussian(at::IntArrayRef shape, double deviation = 1) {
    return at::randn(shape, generator_).mul_(deviation);
  }

  std::int64_t uniform(std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(engine_);
  }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::mt19937 engine_{1};
};

#define RUN_ON_EACH_INSTRUCTION_SET(Suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(kernels::available_instruction_sets()), \
                           [](const auto& info) { return info.param.name(); })

inline const at::Device kGpu(at::kCUDA, 0);

#define REQUIRE_GPU()                                                                  \
  do {                                                                                 \
    if (!at::hasCUDA()) GTEST_SKIP() << "There is no GPU.";                            \
    ASSERT_NE(cuda_capability(kGpu), 0) << "The kernels were not built for this GPU."; \
  } while (false)

inline at::Tensor every_code(Format format) {
  const at::ScalarType type = traits(format).code_type;
  const bool one_byte = c10::elementSize(type) == 1;
  return at::arange(one_byte ? 256 : 65536)
      .to(one_byte ? at::kByte : at::kShort)
      .view(type)
      .view({1, -1});
}

/// Codes times scales, by torch's own casts.
inline at::Tensor in_f64(const Weight& weight) {
  const at::Tensor codes = weight.codes().to(at::kDouble);
  return weight.scales().defined()
             ? codes.mul(along_rows(weight.scales(), codes.dim()).to(at::kDouble))
             : codes;
}

inline double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.to(at::kDouble).sub(expected).norm().div(expected.norm()).item<double>();
}

/// Equal, where NaN equals NaN.
inline bool same_values(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() &&
         a.to(at::kDouble).allclose(b.to(at::kDouble), 0, 0, /*equal_nan=*/true);
}

inline Recipe::Step low_rank_step(const at::Tensor& down, const at::Tensor& up, double strength) {
  Edit edit;
  edit.patch = low_rank_patch(down, up, 1);
  return {std::make_shared<const Edit>(std::move(edit)), strength};
}

}  // namespace flyweight::testing
