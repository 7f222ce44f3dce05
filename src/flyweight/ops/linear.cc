#include "flyweight/ops/linear.h"

#include <ATen/ops/linear.h>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/kernels/cpu/linear.h"
#include "flyweight/ops/cast.h"
#include "flyweight/quant/kernel_bridge.h"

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

/// [tokens, last dimension].
at::Tensor as_tokens(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.reshape(
      {c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1)), tensor.size(-1)});
}

/// Adds one step's product to `output`, which is contiguous.
void add_product(const at::Tensor& output, const at::Tensor& input, const Recipe::Step& step) {
  const Edit& edit = *step.edit;
  const at::Tensor product = edit.patch.algebra->product(edit.patch, as_tokens(input));
  const at::Tensor tokens = as_tokens(output);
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
  at::Tensor tokens = as_tokens(input.resolve_neg());
  if (tokens.stride(1) != 1) tokens = tokens.contiguous();
  const at::Tensor wide_bias = bias.defined() ? bias.to(at::kCPU, at::kFloat).contiguous() : bias;
  std::vector<kernels::LowRankView> low_rank;
  for (const auto& [edit, strength] : weight.steps) {
    if (!kernel_can_fuse(edit->patch)) continue;
    low_rank.push_back({as_matrix(edit->patch["down"]).view(), as_matrix(edit->patch["up"]).view(),
                        static_cast<float>(strength * edit->patch.scale)});
  }
  at::DimVector shape(input.sizes());
  shape.back() = weight.shape[0];
  at::Tensor output = kernel_output(shape, input.scalar_type());
  kernels::linear({as_matrix(tokens).view(), as_matrix(weight.base).view(),
                   wide_bias.defined() ? wide_bias.const_data_ptr<float>() : nullptr, low_rank,
                   as_matrix(as_tokens(output))},
                  torch_threads());
  for (const Recipe::Step& step : weight.steps) {
    if (!kernel_can_fuse(step.edit->patch)) add_product(output, input, step);
  }
  return output;
}

}  // namespace

std::optional<std::string_view> cpu_kernel_obstacle(const Weight& weight, at::ScalarType input_type,
                                                    at::Device input_device) {
  if (!input_device.is_cpu()) return "the input is not on the CPU";
  if (input_type != at::kFloat && input_type != at::kBFloat16 && input_type != at::kHalf) {
    return "the input is not f32, bf16 or f16";
  }
  if (!weight.has_whole_rows()) return "the weight's blocks straddle its rows";
  if (!kernels_can_read(weight))
    return "the weight is not on the CPU, is f64, or is rotated in groups over 256";
  // Such a layer gives PyTorch's own bits, with or without an adapter at strength zero.
  if (weight.is_plain(input_type)) return "the weight is stored in the input's type";
  return std::nullopt;
}

at::Tensor linear(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias) {
  check_shapes(input, weight, bias);
  require_values(weight, input.device());
  if (!weight.is_sum_of_products()) {
    const at::ScalarType wide = at::promoteTypes(input.scalar_type(), at::kFloat);
    return linear(input, Recipe{Weight(weight.values(wide, input.device()))}, bias);
  }
  if (cpu_kernel_obstacle(weight.base, input.scalar_type(), input.device())) {
    return linear_with_aten(input, weight, bias);
  }
  return linear_with_kernel(input, weight, bias);
}

at::Tensor linear_with_aten(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias) {
  const bool separate = weight.is_sum_of_products();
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
