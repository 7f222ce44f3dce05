#include "flyweight/ops/linear.h"

#include <ATen/ops/addcmul.h>
#include <ATen/ops/linear.h>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/kernels/cpu/linear.h"
#include "flyweight/ops/cast.h"
#include "flyweight/ops/fast_product.h"
#include "flyweight/quant/devices.h"

namespace flyweight {
namespace {

void check_shapes(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias) {
  const at::IntArrayRef shape = weight.shape;
  TORCH_CHECK(input.is_floating_point(), "A linear layer needs floating-point input, not ",
              input.scalar_type(), ".");
  TORCH_CHECK(shape.size() == 2 && input.dim() > 0 && input.size(-1) == shape[1],
              "An input of shape ", input.sizes(), " cannot be multiplied by a weight of shape ",
              shape, ".");
  TORCH_CHECK(!bias.defined() || bias.sizes().equals({shape[0]}), "A weight of shape ", shape,
              " cannot have a bias of shape ", bias.sizes(), ".");
}

std::optional<std::string_view> cpu_kernel_obstacle(const Weight& weight,
                                                    at::ScalarType input_type) {
  if (!is_activation_type(input_type)) return "the input is not f32, bf16 or f16";
  if (!traits(weight.format()).encoding) return "the weight is f64";
  if (!weight.has_whole_rows()) return "the weight's blocks straddle its rows";
  if (weight.layout().rotation > kernels::kMostRotation) return "its rotation is wider than 256";
  // Such a layer gives PyTorch's own bits, with or without an adapter at strength zero.
  if (weight.is_plain(input_type)) return "the weight is stored in the input's type";
  return std::nullopt;
}

std::int64_t token_count(const at::Tensor& input) {
  return input.numel() / std::max<std::int64_t>(1, input.size(-1));
}

at::Tensor new_output(const at::Tensor& input, const Recipe& weight) {
  at::DimVector shape(input.sizes());
  shape.back() = weight.shape[0];
  return kernel_output(shape, input.scalar_type(), input.device());
}

/// Adds one step's product to `output`, which is contiguous, and uninitialised if `is_first`.
void add_product(const at::Tensor& output, const at::Tensor& input, const Recipe::Step& step,
                 bool is_first = false) {
  const Edit& edit = *step.edit;
  const at::Tensor tokens = as_tokens(output);
  if (is_low_rank(edit.patch)) {
    const at::Tensor hidden = as_tokens(input).mm(as_rows(edit.patch.as("down", input)).t());
    tokens.addmm_(hidden, edit.patch.as("up", input).t(), is_first ? 0 : 1,
                  step.strength * edit.patch.scale);
    return;
  }
  if (is_first) tokens.zero_();
  const at::Tensor product = edit.patch.algebra->product(edit.patch, as_tokens(input));
  if (edit.pieces.empty()) tokens.add_(product, step.strength);
  std::int64_t column = 0;
  for (const Edit::Piece& piece : edit.pieces) {
    if (piece.own) {
      tokens.narrow(1, piece.first_row, piece.rows)
          .add_(product.narrow(1, column, piece.rows), step.strength);
    }
    column += piece.rows;
  }
}

bool kernel_can_fuse(const Patch& patch) {
  return is_low_rank(patch) && kernels_can_read(patch["down"]) && kernels_can_read(patch["up"]);
}

at::Tensor linear_with_kernel(const at::Tensor& input, const Recipe& weight,
                              const at::Tensor& bias) {
  const at::Tensor tokens = as_kernel_tokens(input);
  const at::Tensor wide_bias = bias.defined() ? bias.to(at::kCPU, at::kFloat).contiguous() : bias;
  std::vector<kernels::LowRankView> low_rank;
  for (const auto& [edit, strength] : weight.steps) {
    if (!kernel_can_fuse(edit->patch)) continue;
    low_rank.push_back({as_matrix(edit->patch["down"]).view(), as_matrix(edit->patch["up"]).view(),
                        static_cast<float>(strength * edit->patch.scale)});
  }
  at::Tensor output = new_output(input, weight);
  kernels::linear({as_matrix(tokens).view(), as_matrix(weight.base).view(),
                   wide_bias.defined() ? wide_bias.const_data_ptr<float>() : nullptr, low_rank,
                   as_matrix(as_tokens(output))},
                  torch_threads());
  for (const Recipe::Step& step : weight.steps) {
    if (!kernel_can_fuse(step.edit->patch)) add_product(output, input, step);
  }
  return output;
}

/// The weight's axis, if its last step only scales along one.
std::optional<std::int64_t> last_gain_axis(const Recipe& weight) {
  if (weight.steps.empty() || weight.base.shape() != weight.shape) return std::nullopt;
  const Edit& edit = *weight.steps.back().edit;
  if (!edit.pieces.empty() || edit.transposed || edit.width) return std::nullopt;
  return edit.patch.algebra->gain_axis(edit.patch);
}

Recipe without_last_step(Recipe weight) {
  weight.steps.pop_back();
  return weight;
}

/// Scales the input or the output in place of the weight.
at::Tensor linear_with_gain(const LinearInput& input, const Recipe& weight, const at::Tensor& bias,
                            std::int64_t axis) {
  const at::Tensor& values = input.values();
  const auto& [edit, strength] = weight.steps.back();
  std::array<std::int64_t, 2> shape{1, 1};
  shape.at(axis) = weight.shape[axis];
  const at::Tensor ones =
      values.new_ones(shape, at::promoteTypes(values.scalar_type(), at::kFloat));
  const at::Tensor gain = edit->patch.algebra->apply(edit->patch, ones, strength).flatten();
  if (axis == 1)
    return linear(values.mul(gain).to(values.scalar_type()), without_last_step(weight), bias);
  at::Tensor output = linear(input, without_last_step(weight), {});
  return bias.defined() ? at::addcmul_out(output, bias.to(values.device()), output, gain)
                        : output.mul_(gain);
}

}  // namespace

std::string LinearPath::text() const {
  constexpr std::array kNames{"8-bit", "CPU kernel", "torch"};
  const std::string_view reason = not_eight_bit.empty() ? not_cpu_kernel : not_eight_bit;
  const std::string name = kNames.at(static_cast<std::size_t>(kind));
  return reason.empty() ? name : c10::str(name, " (", reason, ")");
}

LinearPath choose_path(const Recipe& weight, at::ScalarType input_type, std::int64_t tokens,
                       at::Device device) {
  if (last_gain_axis(weight))
    return choose_path(without_last_step(weight), input_type, tokens, device);
  constexpr std::string_view kRebuilt = "an adapter rebuilds the weight";
  const bool rebuilt = !weight.is_sum_of_products(tokens);
  LinearPath path{LinearPath::Kind::kDecoded};
  if (weight.matmul == Matmul::kFast) {
    const auto obstacle =
        rebuilt ? kRebuilt
                : fast_product_obstacle(weight.base, input_type, tokens, DeviceFacts::of(device));
    if (!obstacle) return {LinearPath::Kind::kEightBit};
    path.not_eight_bit = *obstacle;
  }
  if (!device.is_cpu()) return path;
  path.not_cpu_kernel =
      rebuilt ? kRebuilt : cpu_kernel_obstacle(weight.base, input_type).value_or("");
  if (path.not_cpu_kernel.empty()) path.kind = LinearPath::Kind::kCpuKernel;
  return path;
}

at::Tensor linear(const LinearInput& input, const Recipe& weight, const at::Tensor& bias) {
  const at::Tensor& values = input.values();
  check_shapes(values, weight, bias);
  require_values(weight, values.device());
  if (const auto axis = last_gain_axis(weight)) return linear_with_gain(input, weight, bias, *axis);
  const std::int64_t tokens = token_count(values);
  if (!weight.is_sum_of_products(tokens)) {
    const at::ScalarType wide = at::promoteTypes(values.scalar_type(), at::kFloat);
    return linear(input, Recipe{Weight(weight.values(wide, values.device()))}, bias);
  }
  const LinearPath::Kind kind =
      choose_path(weight, values.scalar_type(), tokens, values.device()).kind;
  if (kind == LinearPath::Kind::kEightBit) return linear_in_eight_bits(input, weight, bias);
  if (kind == LinearPath::Kind::kCpuKernel && weight.base.device().is_cpu()) {
    return linear_with_kernel(values, weight, bias);
  }
  return linear_with_aten(values, weight, bias);
}

at::Tensor linear_in_eight_bits(const LinearInput& input, const Recipe& weight,
                                const at::Tensor& bias) {
  const at::Tensor& values = input.values();
  at::Tensor output = new_output(values, weight);
  // Adapters see the input as it is. Their sum waits in the output for the last pass.
  bool has_addend = false;
  for (const Recipe::Step& step : weight.steps) {
    add_product(output, values, step, /*is_first=*/!std::exchange(has_addend, true));
  }
  const at::Tensor tokens = as_tokens(output);
  const at::Tensor ready_bias =
      bias.defined()
          ? bias.to(values.device(),
                    is_activation_type(bias.scalar_type()) ? bias.scalar_type() : at::kFloat)
                .resolve_neg()
                .contiguous()
          : bias;
  fast_product(input.rounded(token_format_for(weight.base)), weight.base.to(values.device()),
               ready_bias, has_addend ? tokens : at::Tensor(), tokens);
  return output;
}

at::Tensor linear_with_aten(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias) {
  const bool separate = weight.is_sum_of_products(token_count(input));
  const at::Tensor matrix =
      cast_for_use(separate ? Recipe{weight.base} : weight, input.scalar_type(), input.device());
  at::Tensor output =
      at::linear(input, matrix,
                 bias.defined() ? bias.to(input.device(), input.scalar_type()) : bias)
          .contiguous();
  if (separate) {
    for (const Recipe::Step& step : weight.steps) add_product(output, input, step);
  }
  return output;
}

at::Tensor linear_input_gradient(const at::Tensor& gradient, const Recipe& weight) {
  if (!weight.is_row_local()) {
    return gradient.matmul(cast_for_use(weight, gradient.scalar_type(), gradient.device()));
  }
  at::Tensor result =
      gradient.matmul(cast_for_use({weight.base}, gradient.scalar_type(), gradient.device()))
          .contiguous();
  for (const auto& [edit, strength] : weight.steps) {
    const at::Tensor hidden = as_tokens(gradient).mm(edit->patch.as("up", gradient));
    as_tokens(result).addmm_(hidden, as_rows(edit->patch.as("down", gradient)), 1,
                             strength * edit->patch.scale);
  }
  return result;
}

}  // namespace flyweight
