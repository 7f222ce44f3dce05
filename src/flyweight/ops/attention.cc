#include "flyweight/ops/attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "flyweight/kernels/cpu/attention.h"
#include "flyweight/kernels/cpu/instruction_set.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// With fewer queries or keys, packing costs more than the faster products save.
constexpr std::int64_t kLeastTokens = 64;

bool suits_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  const at::ScalarType type = query.scalar_type();
  if (type != at::kFloat && (type != at::kBFloat16 || kernels::has_bf16_matrix_unit()))
    return false;
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    if (!tensor->is_cpu() || tensor->is_nested() || tensor->is_neg() ||
        tensor->scalar_type() != type || tensor->dim() != 4 || tensor->numel() == 0 ||
        tensor->stride(3) != 1 || tensor->size(0) != query.size(0) ||
        tensor->size(1) != query.size(1) || tensor->size(2) < kLeastTokens ||
        tensor->size(3) > kernels::kMostHeadWidth) {
      return false;
    }
  }
  return key.size(3) == query.size(3) && key.size(2) == value.size(2);
}

kernels::MutableMatrix head_of(const at::Tensor& tensor, std::int64_t batch, std::int64_t head) {
  return as_matrix(tensor[batch][head]);
}

}  // namespace

std::optional<at::Tensor> attention_on_cpu(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, std::optional<double> scale) {
  if (!suits_kernel(query, key, value)) return std::nullopt;
  // Tokens outermost, as torch has them, so that joining the heads afterwards is free.
  at::Tensor output = kernel_output({query.size(0), query.size(2), query.size(1), value.size(3)},
                                    query.scalar_type())
                          .transpose(1, 2);
  std::vector<kernels::AttentionHead> heads;
  for (std::int64_t b = 0; b < query.size(0); ++b) {
    for (std::int64_t h = 0; h < query.size(1); ++h) {
      heads.push_back({head_of(query, b, h).view(), head_of(key, b, h).view(),
                       head_of(value, b, h).view(), head_of(output, b, h)});
    }
  }
  // A logit's error is its weight's relative error. torch rounds bf16 weights by up to 4e-3.
  const float tolerance = query.scalar_type() == at::kFloat ? 7e-4F : 2e-3F;
  const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))));
  if (!kernels::attention(heads, factor, tolerance, torch_threads())) return std::nullopt;
  return output;
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::int64_t heads, const AttentionOptions& options) {
  const auto split = [heads](const at::Tensor& tokens) {
    return tokens.unflatten(1, {heads, -1}).unsqueeze(0).transpose(1, 2);
  };
  const at::Tensor q = split(query);
  const at::Tensor k = split(key);
  const at::Tensor v = split(value);
  const std::optional<at::Tensor> bias =
      options.bias.defined() ? std::optional(options.bias.unsqueeze(0)) : std::nullopt;
  std::optional<at::Tensor> output;
  if (!bias && !options.causal) output = attention_on_cpu(q, k, v, options.scale);
  if (!output)
    output = at::scaled_dot_product_attention(q, k, v, bias, 0, options.causal, options.scale);
  return output->squeeze(0).transpose(0, 1).flatten(1);
}

}  // namespace flyweight
