#include "flyweight/models/t5.h"

#include <algorithm>
#include <cmath>

#include "flyweight/io/text.h"
#include "flyweight/ops/attention.h"

namespace flyweight {
namespace {

constexpr std::string_view kFirstAttention = "encoder.block.0.layer.0.SelfAttention";
constexpr std::string_view kFirstFeedForward = "encoder.block.0.layer.1.DenseReluDense";

std::string activation_name(const Config& config, bool gated) {
  const std::string kind =
      config.get<std::string>("feed_forward_proj").value_or(gated ? "gated-gelu" : "relu");
  return config.get<std::string>("dense_act_fn")
      .value_or(kind == "gated-gelu" ? "gelu_new" : without_prefix(kind, "gated-").value_or(kind));
}

/// Half of the buckets look each way. Of each half, half are exact, and the rest grow
/// logarithmically.
std::int64_t bucket_of(std::int64_t offset, std::int64_t buckets, std::int64_t farthest) {
  const std::int64_t one_way = buckets / 2;
  const std::int64_t exact = one_way / 2;
  const std::int64_t side = offset > 0 ? one_way : 0;
  const std::int64_t distance = std::abs(offset);
  if (distance < exact) return side + distance;
  // In f32 like transformers, since some distances fall on a boundary.
  const float share =
      std::log(static_cast<float>(distance) / static_cast<float>(exact)) /
      static_cast<float>(std::log(static_cast<double>(farthest) / static_cast<double>(exact)));
  return side + std::min(one_way - 1, exact + static_cast<std::int64_t>(
                                                  share * static_cast<float>(one_way - exact)));
}

}  // namespace

T5::T5(const Scope& scope)
    : width_(scope.size("encoder.final_layer_norm.weight", 0)),
      heads_((scope / kFirstAttention).size("relative_attention_bias.weight", 1)),
      inner_width_((scope / kFirstAttention).size("q.weight", 0)),
      feed_forward_width_((scope / kFirstFeedForward).size("wo.weight", 1)),
      farthest_(scope.config().get<std::int64_t>("relative_attention_max_distance").value_or(128)),
      gated_((scope / kFirstFeedForward).has("wi_0.weight")),
      norm_{.centres = false,
            .epsilon = scope.config().get<double>("layer_norm_epsilon").value_or(1e-6)},
      activation_(scope.config(), activation_name(scope.config(), gated_)),
      embed_tokens_(
          scope / (scope.has("encoder.embed_tokens.weight") ? "encoder.embed_tokens" : "shared"),
          width_),
      relative_attention_bias_(scope / kFirstAttention / "relative_attention_bias", heads_),
      final_layer_norm_(scope / "encoder.final_layer_norm", width_, norm_) {
  const std::int64_t buckets = relative_attention_bias_.entries();
  TORCH_CHECK_VALUE(inner_width_ % heads_ == 0 && buckets >= 4 && farthest_ > buckets / 4,
                    scope.source().path(), " cannot be a T5, with ", heads_,
                    " heads in a width of ", inner_width_, " and ", buckets,
                    " buckets up to a distance of ", farthest_, ".");
  const Scope blocks = scope / "encoder.block";
  TORCH_CHECK_VALUE(!blocks.has("1.layer.0.SelfAttention.relative_attention_bias.weight"),
                    scope.source().path(), " is umT5, which Wan uses. FLUX needs T5-XXL.");
  for (std::int64_t i = 0, count = blocks.count("layer.0.layer_norm.weight"); i < count; ++i) {
    blocks_.push_back(read_block(blocks / i / "layer"));
  }
  scope.require_all_taken({"shared."});
  if (!scope.source().config_is_borrowed)
    scope.require_config_agrees("num_layers", std::ssize(blocks_));
}

T5::Block T5::read_block(const Scope& scope) const {
  const Scope attention = scope / "0.SelfAttention";
  const Scope feed_forward = scope / "1.DenseReluDense";
  const auto inward = [&](const char* name) {
    return Linear(feed_forward / name, width_, feed_forward_width_, Bias::kWithout);
  };
  return {{scope / "0.layer_norm", width_, norm_},
          {attention / "q", width_, inner_width_, Bias::kWithout},
          {attention / "k", width_, inner_width_, Bias::kWithout},
          {attention / "v", width_, inner_width_, Bias::kWithout},
          {attention / "o", inner_width_, width_, Bias::kWithout},
          {scope / "1.layer_norm", width_, norm_},
          inward(gated_ ? "wi_0" : "wi"),
          gated_ ? std::optional(inward("wi_1")) : std::nullopt,
          {feed_forward / "wo", feed_forward_width_, width_, Bias::kWithout}};
}

std::int64_t T5::activation_bytes(std::int64_t tokens) const {
  return 4 * tokens *
             (4 * width_ + 4 * inner_width_ + 4 * feed_forward_width_ + 2 * heads_ * tokens) +
         embed_tokens_.scratch_bytes();
}

at::Tensor T5::position_bias(std::int64_t tokens, at::Device device) const {
  std::vector<std::int64_t> buckets;  // for each offset of the key from the query
  for (std::int64_t offset = 1 - tokens; offset < tokens; ++offset) {
    buckets.push_back(bucket_of(offset, relative_attention_bias_.entries(), farthest_));
  }
  return relative_attention_bias_(buckets)
      .t()
      .contiguous()
      .to(device)
      .unfold(1, tokens, 1)
      .flip(1)
      .contiguous();
}

at::Tensor T5::encode(std::span<const std::int64_t> ids, const Progress& progress) const {
  const at::Tensor x = embed_tokens_(ids).to(blocks_.front().q.device());
  const AttentionOptions options{.scale = 1, .bias = position_bias(x.size(0), x.device())};
  std::int64_t done = 0;
  for (const Block& block : blocks_) {
    LinearInput h = block.attention_norm(x, block.q.wants(x));
    const at::Tensor q = block.q(h);
    const at::Tensor k = block.k(h);
    x.add_(block.o(attention(q, k, block.v(h), heads_, options)));

    h = block.feed_forward_norm(x, block.wi.wants(x));
    const at::Tensor hidden = block.wi(h);
    x.add_(block.wo(activation_(hidden, block.wi_gate ? (*block.wi_gate)(h) : at::Tensor(),
                                block.wo.wants(x))));
    if (progress) progress(++done, std::ssize(blocks_));
  }
  return final_layer_norm_(x).values();
}

}  // namespace flyweight
