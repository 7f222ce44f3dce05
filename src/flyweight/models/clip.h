#pragma once

#include "flyweight/models/layers.h"

namespace flyweight {

/// CLIP's text encoder.
class Clip {
 public:
  explicit Clip(const Scope& scope);

  /// The state at the end token, without projection: [1, width].
  [[nodiscard]] at::Tensor pooled(std::span<const std::int64_t> ids) const;

  [[nodiscard]] std::int64_t width() const { return width_; }
  [[nodiscard]] std::int64_t most_tokens() const { return position_embedding_.entries(); }
  [[nodiscard]] std::int64_t activation_bytes() const;

 private:
  struct Layer {
    AffineNorm layer_norm1;
    Linear q_proj, k_proj, v_proj, out_proj;
    AffineNorm layer_norm2;
    Linear fc1, fc2;
  };

  [[nodiscard]] Layer read_layer(const Scope& scope) const;

  std::int64_t width_, mlp_width_, heads_;
  Norm norm_;
  std::optional<std::int64_t> end_token_;
  NamedActivation activation_;
  Embedding token_embedding_, position_embedding_;
  std::vector<Layer> layers_;
  AffineNorm final_layer_norm_;
};

}  // namespace flyweight
