#include "flyweight/ops/fast_product.h"

#include <ATen/Context.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/_scaled_mm.h>

#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/quant/devices.h"

namespace flyweight {
namespace {

constexpr int kTuring = 75;
constexpr int kAda = 89;

/// 127 * 128 times this still fits an int32.
constexpr std::int64_t kMostInt8Width = 1 << 17;

// Below these sizes the CPU's precise kernels measure faster.
constexpr std::int64_t kLeastCpuTokens = 128;
constexpr std::int64_t kLeastCpuWidth = 1024;

std::optional<std::string_view> cpu_obstacle(const Weight& weight, std::int64_t tokens,
                                             const DeviceFacts& device) {
  if (!traits(weight.format()).is_int8()) return "the CPU has no FP8 products";
  if (!device.has_fast_int8) return "this processor's INT8 products are no faster";
  if (tokens < kLeastCpuTokens || std::min(weight.shape()[0], weight.shape()[1]) < kLeastCpuWidth) {
    return "at this size the CPU's precise product is faster";
  }
  return std::nullopt;
}

std::optional<std::string_view> cuda_obstacle(const Weight& weight, const DeviceFacts& device) {
  if (device.cuda_capability < kTuring) return "Flyweight was built without kernels for this GPU";
  if (!traits(weight.format()).is_int8() && device.cuda_capability < kAda) {
    return "this GPU has no FP8 tensor cores; int8 weights would use its INT8 ones";
  }
  if (weight.shape()[0] % 16 != 0 || weight.shape()[1] % 16 != 0) {
    return "both of the weight's dimensions must be multiples of 16";
  }
  if (device.cuda_capability == kTuring && weight.shape()[0] % 32 != 0) {
    return "on this GPU the outputs must be a multiple of 32";
  }
  return std::nullopt;
}

}  // namespace

DeviceFacts DeviceFacts::of(at::Device device) {
  // Without oneDNN, ATen's INT8 product is a plain loop.
  return {device.type(), flyweight::cuda_capability(device),
          kernels::has_int8_dot_products() && at::hasMKLDNN() &&
              at::globalContext().userEnabledMkldnn()};
}

std::optional<std::string_view> fast_product_obstacle(const Weight& weight,
                                                      at::ScalarType input_type,
                                                      std::int64_t tokens,
                                                      const DeviceFacts& device) {
  const FormatTraits& format = traits(weight.format());
  if (!format.quantized() || format.has_blocks()) return "the weight is not FP8 or INT8";
  if (weight.layout().wants_precise_products) return "its file asks for full-precision products";
  if (weight.scaling() == Scaling::kTile) return "the weight has a scale for each tile";
  if (weight.layout().rotation > kernels::kMostRotation) return "its rotation is wider than 256";
  if (!is_activation_type(input_type)) return "the input is not f32, bf16 or f16";
  if (tokens == 0 || c10::multiply_integers(weight.shape()) == 0) return "the product is empty";
  if (traits(weight.format()).is_int8() && weight.shape()[1] > kMostInt8Width)
    return "its sums could overflow an int32";
  if (device.type == at::kCPU) return cpu_obstacle(weight, tokens, device);
  if (device.type == at::kCUDA) return cuda_obstacle(weight, device);
  return "only CUDA and the CPU have 8-bit products";
}

TokenFormat token_format_for(const Weight& weight) {
  // E5M2 weights too: tensor cores refuse two E5M2 factors, and E4M3 is the finer.
  return {traits(weight.format()).is_int8() ? at::kChar : at::kFloat8_e4m3fn,
          weight.layout().rotation};
}

void fast_product(const RoundedInput& input, const Weight& weight, const at::Tensor& bias,
                  const at::Tensor& addend, const at::Tensor& output) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool integer = traits(weight.format()).is_int8();
  const at::Tensor one =
      integer && weight.scales().defined() ? at::Tensor() : input.scales().new_ones({});
  // Scales wait for the last pass, since FP8 products with a scale a row can take twice as long.
  // Unscaled sums are too large for f16.
  const at::Tensor product =
      integer
          ? at::_int_mm(input.codes(), weight.codes().t())
          : at::_scaled_mm(input.codes(), weight.codes().t(), one, one, std::nullopt, std::nullopt,
                           output.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat);
  const auto as_row = [](const at::Tensor& vector) {
    return vector.defined() ? vector.view({1, -1}) : vector;
  };
  run_on(output.device(), kernels::RowJob(kernels::FinishProduct{
                              view_of(integer ? product.view(at::kFloat) : product), integer,
                              input.scales().const_data_ptr<float>(),
                              view_of(as_row(weight.scales().defined() ? weight.scales() : one)),
                              view_of(as_row(bias)), view_of(addend), as_matrix(output)}));
}

}  // namespace flyweight
