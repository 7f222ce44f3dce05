// The fused operations, for diffusers' blocks and for benchmarks.

#include "flyweight/ops/fused.h"

#include "bindings.h"
#include "flyweight/adapters/live_weight.h"
#include "flyweight/ops/convolution.h"

namespace flyweight::python {

void bind_fused(py::module_& module) {
  using OptionalTensor = std::optional<at::Tensor>;
  module.def(
      "normalize",
      [](const at::Tensor& input, bool centres, double epsilon, const at::Tensor& scale,
         double scale_offset, const OptionalTensor& shift) {
        return normalize(input, {centres, epsilon, scale_offset}, scale,
                         shift.value_or(at::Tensor()))
            .values();
      },
      WithoutGil());
  module.def(
      "tanh_gelu",
      [](const at::Tensor& input, const OptionalTensor& prefix) {
        return activate(input, kTanhGelu, {.prefix = prefix.value_or(at::Tensor())}).values();
      },
      WithoutGil());
  module.def(
      "normalize_and_turn",
      [](const at::Tensor& input, const OptionalTensor& weight, double epsilon,
         const at::Tensor& cosines, const at::Tensor& sines, const at::Tensor& output) {
        normalize_and_turn(input, weight.value_or(at::Tensor()), epsilon, {cosines, sines}, output);
      },
      WithoutGil());
  module.def(
      "convolution_on_cpu",
      [](const at::Tensor& input, const LiveWeight& weight, const OptionalTensor& bias,
         std::array<std::int64_t, 2> padding) -> OptionalTensor {
        // A layer that is stored in its input's type gives PyTorch's own bits.
        const Recipe outline = weight.recipe_outline();
        if (outline.base.is_plain(input.scalar_type()) ||
            !convolution_suits_cpu(input, outline.shape, padding))
          return std::nullopt;
        return convolution_on_cpu(input, weight.recipe(), bias.value_or(at::Tensor()), padding);
      },
      WithoutGil());
  module.def("add_gated", add_gated, WithoutGil());
  module.def(
      "round_tokens",
      [](const at::Tensor& input, at::ScalarType code_type) {
        return LinearInput(input).rounded({code_type}).codes();
      },
      WithoutGil());
}

}  // namespace flyweight::python
