#pragma once

#include "flyweight/adapters/recipe.h"

namespace flyweight {

/// input [..., in] times the effective weight [out, in], transposed, plus `bias` if it is defined.
/// The result has the input's type and device, whatever the weight's and the bias's are.
at::Tensor linear(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias = {});

/// The gradient of `linear` with respect to its input, for `gradient` [..., out].
at::Tensor linear_input_gradient(const at::Tensor& gradient, const Recipe& weight);

/// Why `linear` cannot use the CPU kernel for such an input, or nullopt when it can.
std::optional<std::string_view> cpu_kernel_obstacle(const Weight& weight, at::ScalarType input_type,
                                                    at::Device input_device);

/// `linear` in ATen calls: the path for every device but the CPU.
at::Tensor linear_with_aten(const at::Tensor& input, const Recipe& weight,
                            const at::Tensor& bias = {});

}  // namespace flyweight
