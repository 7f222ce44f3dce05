// With pixels as tokens, each position of the filter is a linear layer on the same tokens, shifted.
// So the picture is rounded to int16 once, and is never unfolded.

#include "flyweight/ops/convolution.h"

#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/kernels/cpu/linear.h"
#include "flyweight/ops/cast.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// With fewer, rearranging the picture and the filter costs more than the faster products save.
std::int64_t least_channels(at::ScalarType type) {
  return type == at::kBFloat16 && kernels::has_bf16_dot_products() ? 768 : 96;
}

/// [outputs, height * width * inputs], still as codes if they can be moved one by one.
Weight with_inputs_innermost(const Recipe& weight) {
  const bool as_stored = weight.is_bare() && weight.base.device().is_cpu() &&
                         kernels_can_read(weight.base) && !as_matrix(weight.base).is_packed();
  const Weight source = as_stored ? weight.base : Weight(weight.values(at::kFloat, at::kCPU));
  return Weight(source.bits().permute({0, 2, 3, 1}).flatten(1).view(source.codes().scalar_type()),
                source.scales());
}

}  // namespace

bool convolution_suits_cpu(const at::Tensor& input, at::IntArrayRef filter,
                           std::array<std::int64_t, 2> padding) {
  const at::ScalarType type = input.scalar_type();
  return (type == at::kFloat || type == at::kBFloat16) && input.is_cpu() && input.dim() == 4 &&
         filter.size() == 4 && input.size(1) == filter[1] &&
         std::min(filter[0], filter[1]) >= least_channels(type) && filter[2] * filter[3] > 1 &&
         input.numel() > 0 && std::min(padding[0], padding[1]) >= 0 &&
         input.size(2) + 2 * padding[0] >= filter[2] && input.size(3) + 2 * padding[1] >= filter[3];
}

at::Tensor convolution_on_cpu(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias,
                              std::array<std::int64_t, 2> padding) {
  TORCH_CHECK(convolution_suits_cpu(input, weight.shape, padding) &&
                  (!bias.defined() || bias.sizes().equals({weight.shape[0]})),
              "A filter of shape ", at::IntArrayRef(weight.shape),
              " does not fit its input or its bias.");
  require_values(weight, input.device());
  const auto [outputs, inputs, filter_height, filter_width] =
      std::array{weight.shape[0], weight.shape[1], weight.shape[2], weight.shape[3]};
  const std::int64_t height = input.size(2) + 2 * padding[0];
  const std::int64_t width = input.size(3) + 2 * padding[1];

  at::Tensor pixels = kernel_output({input.size(0), height, width, inputs}, input.scalar_type());
  for (const int side : {1, 2}) {
    pixels.narrow(side, 0, padding[side - 1]).zero_();
    pixels.slice(side, pixels.size(side) - padding[side - 1]).zero_();
  }
  pixels.narrow(1, padding[0], input.size(2))
      .narrow(2, padding[1], input.size(3))
      .copy_(input.permute({0, 2, 3, 1}));

  const Weight filter = with_inputs_innermost(weight);
  const kernels::MatrixView whole = as_matrix(filter).view();
  std::vector<kernels::ShiftedWeight> shifted;
  for (std::int64_t tap = 1; tap < filter_height * filter_width; ++tap) {
    shifted.push_back({whole.columns_from(tap * inputs, inputs),
                       tap / filter_width * width + tap % filter_width});
  }
  // Results for filters that hang over the right or the lower edge are computed too, and left out.
  const at::Tensor sums =
      kernel_output({input.size(0), height, width, outputs}, input.scalar_type());
  const at::Tensor wide_bias = bias.defined() ? bias.to(at::kCPU, at::kFloat).contiguous() : bias;
  const kernels::MatrixView tokens = view_of(pixels.flatten(0, 2));
  kernels::linear({tokens,
                   whole.columns_from(0, inputs),
                   bias.defined() ? wide_bias.const_data_ptr<float>() : nullptr,
                   {},
                   as_matrix(sums.flatten(0, 2)).slice(0, tokens.rows - shifted.back().shift),
                   shifted},
                  torch_threads());
  pixels.reset();
  return sums.narrow(1, 0, height - filter_height + 1)
      .narrow(2, 0, width - filter_width + 1)
      .permute({0, 3, 1, 2})
      .contiguous(input.suggest_memory_format());
}

}  // namespace flyweight
