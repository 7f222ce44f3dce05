#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace flyweight {

/// Unmasked attention on [batch, heads, tokens, width] through the int16 kernel, without gradients.
/// Nullopt where torch's own is faster, or where int16 would be too coarse for this data.
std::optional<at::Tensor> attention_on_cpu(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, std::optional<double> scale);

struct AttentionOptions {
  std::optional<double> scale = std::nullopt;  ///< one over the root of a head's width if not given
  at::Tensor bias = {};                        ///< [heads, tokens, tokens], added to the logits
  bool causal = false;
};

/// Self-attention on [tokens, heads * width], in the fastest way that the device has.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::int64_t heads, const AttentionOptions& options = {});

}  // namespace flyweight
