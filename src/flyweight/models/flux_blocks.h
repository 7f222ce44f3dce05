// FLUX.1's two kinds of block. States are [tokens, width] and change in place.
#pragma once

#include "flyweight/models/layers.h"

namespace flyweight {

struct FluxSizes {
  std::int64_t width, head_width, mlp_width;
};

/// What the step does to one part of a block: [width] each.
struct Modulation {
  at::Tensor shift, scale, gate;

  /// The `index`th three of a modulation layer's output.
  static Modulation of(const at::Tensor& values, std::int64_t width, std::int64_t index = 0);

  /// LayerNorm, scaled and shifted.
  [[nodiscard]] LinearInput operator()(const at::Tensor& x, NextFormat next) const;
};

/// Makes one stream's queries, keys and values.
class Projections {
 public:
  struct Names {
    const char *query, *key, *value, *query_norm, *key_norm;
  };
  struct Result {
    at::Tensor query, key, value;
  };

  Projections(const Scope& scope, const Names& names, const FluxSizes& sizes);

  [[nodiscard]] NextFormat wants(const at::Tensor& x) const { return query_.wants(x); }
  [[nodiscard]] at::Device device() const { return query_.device(); }

  /// Queries and keys go into those of `into` that are defined.
  Result operator()(const LinearInput& h, const Turns& turns, const Result& into = {}) const;

 private:
  Linear query_, key_, value_;
  Vector query_norm_, key_norm_;
};

/// Text and image have their own weights, and attend to each other.
class DoubleBlock {
 public:
  DoubleBlock(const Scope& scope, const FluxSizes& sizes);

  [[nodiscard]] at::Device device() const { return image_qkv_.device(); }

  /// The first `text_tokens` of `x` are text. Each modulation is [6 * width].
  void operator()(const at::Tensor& x, std::int64_t text_tokens, const at::Tensor& image_modulation,
                  const at::Tensor& text_modulation, const Turns& turns) const;

 private:
  /// What follows attention in one stream.
  struct Tail {
    Linear out, mlp_in, mlp_out;
    void operator()(const at::Tensor& x, const at::Tensor& attended,
                    const at::Tensor& modulation) const;
  };

  FluxSizes sizes_;
  Projections image_qkv_, text_qkv_;
  Tail image_, text_;
};

/// Attention and the MLP run side by side, on all tokens.
class SingleBlock {
 public:
  SingleBlock(const Scope& scope, const FluxSizes& sizes);

  [[nodiscard]] at::Device device() const { return qkv_.device(); }

  /// `modulation` is [3 * width].
  void operator()(const at::Tensor& x, const at::Tensor& modulation, const Turns& turns) const;

 private:
  FluxSizes sizes_;
  Projections qkv_;
  Linear proj_mlp_, proj_out_;
};

}  // namespace flyweight
