#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace flyweight {

/// Unmasked attention on [batch, heads, tokens, width] through the int16 kernel, without gradients.
/// Nullopt where torch's own is faster, or where int16 would be too coarse for this data.
std::optional<at::Tensor> attention_on_cpu(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, std::optional<double> scale);

}  // namespace flyweight
