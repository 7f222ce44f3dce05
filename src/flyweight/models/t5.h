#pragma once

#include "flyweight/models/layers.h"

namespace flyweight {

/// T5's encoder, with no mask on padding, as FLUX uses it.
class T5 {
 public:
  explicit T5(const Scope& scope);

  /// [ids, width]. Progress is in blocks.
  [[nodiscard]] at::Tensor encode(std::span<const std::int64_t> ids,
                                  const Progress& progress = {}) const;

  [[nodiscard]] std::int64_t width() const { return width_; }
  [[nodiscard]] std::int64_t activation_bytes(std::int64_t tokens) const;

 private:
  struct Block {
    AffineNorm attention_norm;
    Linear q, k, v, o;
    AffineNorm feed_forward_norm;
    Linear wi;
    std::optional<Linear> wi_gate;
    Linear wo;
  };

  [[nodiscard]] Block read_block(const Scope& scope) const;
  /// [heads, tokens, tokens].
  [[nodiscard]] at::Tensor position_bias(std::int64_t tokens, at::Device device) const;

  std::int64_t width_, heads_, inner_width_, feed_forward_width_, farthest_;
  bool gated_;
  Norm norm_;
  NamedActivation activation_;
  Embedding embed_tokens_, relative_attention_bias_;
  std::vector<Block> blocks_;
  AffineNorm final_layer_norm_;
};

}  // namespace flyweight
