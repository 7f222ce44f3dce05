#include "flyweight/models/clip.h"

#include <algorithm>
#include <numeric>

#include "flyweight/ops/attention.h"

namespace flyweight {
namespace {

constexpr std::int64_t kClipLWidth = 768;
constexpr std::int64_t kClipLHeads = 12;

std::int64_t count_heads(const Scope& scope, std::int64_t width) {
  const std::optional<std::int64_t> heads = scope.config().get<std::int64_t>("num_attention_heads");
  TORCH_CHECK_VALUE(heads || width == kClipLWidth, scope.source().path(), " is ", width,
                    " wide, so it is not CLIP-L, and no config.json says how many heads it has.");
  TORCH_CHECK_VALUE(!heads || (*heads > 0 && width % *heads == 0), scope.config().path().string(),
                    " gives ", heads.value_or(0), " heads to a CLIP that is ", width, " wide.");
  return heads.value_or(kClipLHeads);
}

}  // namespace

Clip::Clip(const Scope& scope)
    : width_(scope.size("final_layer_norm.weight", 0)),
      mlp_width_(scope.size("encoder.layers.0.mlp.fc1.weight", 0)),
      heads_(count_heads(scope, width_)),
      norm_{.epsilon = scope.config().get<double>("layer_norm_eps").value_or(1e-5)},
      end_token_(scope.config().get<std::int64_t>("eos_token_id")),
      activation_(scope.config(),
                  scope.config().get<std::string>("hidden_act").value_or("quick_gelu")),
      token_embedding_(scope / "embeddings.token_embedding", width_),
      position_embedding_(scope / "embeddings.position_embedding", width_),
      final_layer_norm_(scope / "final_layer_norm", width_, norm_) {
  // CLIP-L's own config has this number, which is not its end token's.
  if (end_token_ == 2) end_token_.reset();
  const Scope layers = scope / "encoder.layers";
  for (std::int64_t i = 0, count = layers.count("layer_norm1.weight"); i < count; ++i) {
    layers_.push_back(read_layer(layers / i));
  }
  scope.require_all_taken();
  scope.require_config_agrees("hidden_size", width_);
  scope.require_config_agrees("num_hidden_layers", std::ssize(layers_));
}

Clip::Layer Clip::read_layer(const Scope& scope) const {
  return {
      {scope / "layer_norm1", width_, norm_},         {scope / "self_attn.q_proj", width_, width_},
      {scope / "self_attn.k_proj", width_, width_},   {scope / "self_attn.v_proj", width_, width_},
      {scope / "self_attn.out_proj", width_, width_}, {scope / "layer_norm2", width_, norm_},
      {scope / "mlp.fc1", width_, mlp_width_},        {scope / "mlp.fc2", mlp_width_, width_}};
}

std::int64_t Clip::activation_bytes() const {
  return 4 * most_tokens() * (8 * width_ + 3 * mlp_width_) + token_embedding_.scratch_bytes();
}

at::Tensor Clip::pooled(std::span<const std::int64_t> ids) const {
  // The end token has the highest id. Attention is causal, so what follows it does not matter.
  const auto end = end_token_ ? std::ranges::find(ids, *end_token_) : std::ranges::max_element(ids);
  TORCH_CHECK_VALUE(end != ids.end(),
                    "CLIP's tokenizer does not give the end token that its config names, ",
                    end_token_.value_or(0), ". It belongs to another model.");
  ids = ids.first(end - ids.begin() + 1);
  std::vector<std::int64_t> positions(ids.size());
  std::iota(positions.begin(), positions.end(), 0);

  const at::Tensor x = token_embedding_(ids)
                           .add_(position_embedding_(positions))
                           .to(layers_.front().q_proj.device());
  for (const Layer& layer : layers_) {
    const LinearInput h = layer.layer_norm1(x, layer.q_proj.wants(x));
    const at::Tensor q = layer.q_proj(h);
    const at::Tensor k = layer.k_proj(h);
    x.add_(layer.out_proj(attention(q, k, layer.v_proj(h), heads_, {.causal = true})));
    const at::Tensor hidden = layer.fc1(layer.layer_norm2(x, layer.fc1.wants(x)));
    x.add_(layer.fc2(activation_(hidden, {}, layer.fc2.wants(x))));
  }
  return final_layer_norm_(x.narrow(0, x.size(0) - 1, 1)).values();
}

}  // namespace flyweight
