#pragma once

#include <array>

#include "flyweight/adapters/recipe.h"

namespace flyweight {

/// Whether `convolution_on_cpu` takes these, and is faster than torch's own.
bool convolution_suits_cpu(const at::Tensor& input, at::IntArrayRef filter,
                           std::array<std::int64_t, 2> padding);

/// A 2-D convolution with a stride of one, of [batch, channels, height, width], through the linear
/// kernel and without gradients. The result has the input's memory format.
at::Tensor convolution_on_cpu(const at::Tensor& input, const Recipe& weight, const at::Tensor& bias,
                              std::array<std::int64_t, 2> padding);

}  // namespace flyweight
