#include "flyweight/models/flux_blocks.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>

#include "flyweight/ops/attention.h"

namespace flyweight {
namespace {

constexpr double kEpsilon = 1e-6;
constexpr Projections::Names kImageNames{"to_q", "to_k", "to_v", "norm_q.weight", "norm_k.weight"};
constexpr Projections::Names kTextNames{"add_q_proj", "add_k_proj", "add_v_proj",
                                        "norm_added_q.weight", "norm_added_k.weight"};

at::Tensor attend(const Projections::Result& qkv, const FluxSizes& sizes) {
  return attention(qkv.query, qkv.key, qkv.value, sizes.width / sizes.head_width);
}

/// FLUX's states outgrow f16. Its reference code clips them after each block, and so do we.
void keep_in_range(const at::Tensor& x) {
  if (x.scalar_type() == at::kHalf) x.clamp_(-65504, 65504);
}

}  // namespace

Modulation Modulation::of(const at::Tensor& values, std::int64_t width, std::int64_t index) {
  const at::Tensor parts = values.view({-1, 3, width})[index];
  return {parts[0], parts[1], parts[2]};
}

LinearInput Modulation::operator()(const at::Tensor& x, NextFormat next) const {
  return normalize(x, {.epsilon = kEpsilon, .scale_offset = 1}, scale, shift, next);
}

Projections::Projections(const Scope& scope, const Names& names, const FluxSizes& sizes)
    : query_(scope / names.query, sizes.width, sizes.width),
      key_(scope / names.key, sizes.width, sizes.width),
      value_(scope / names.value, sizes.width, sizes.width),
      query_norm_(scope, names.query_norm, sizes.head_width),
      key_norm_(scope, names.key_norm, sizes.head_width) {}

Projections::Result Projections::operator()(const LinearInput& h, const Turns& turns,
                                            const Result& into) const {
  const auto turned = [&](const Linear& layer, const Vector& norm, const at::Tensor& place) {
    const at::Tensor projected = layer(h);
    const at::Tensor& result = place.defined() ? place : projected;
    normalize_and_turn(projected, norm.like(projected), kEpsilon, turns, result);
    return result;
  };
  return {turned(query_, query_norm_, into.query), turned(key_, key_norm_, into.key), value_(h)};
}

DoubleBlock::DoubleBlock(const Scope& scope, const FluxSizes& sizes)
    : sizes_(sizes),
      image_qkv_(scope / "attn", kImageNames, sizes),
      text_qkv_(scope / "attn", kTextNames, sizes),
      image_{{scope / "attn.to_out.0", sizes.width, sizes.width},
             {scope / "ff.net.0.proj", sizes.width, sizes.mlp_width},
             {scope / "ff.net.2", sizes.mlp_width, sizes.width}},
      text_{{scope / "attn.to_add_out", sizes.width, sizes.width},
            {scope / "ff_context.net.0.proj", sizes.width, sizes.mlp_width},
            {scope / "ff_context.net.2", sizes.mlp_width, sizes.width}} {}

void DoubleBlock::Tail::operator()(const at::Tensor& x, const at::Tensor& attended,
                                   const at::Tensor& modulation) const {
  add_gated(x, Modulation::of(modulation, x.size(1), 0).gate, out(attended), x);
  const Modulation modulate = Modulation::of(modulation, x.size(1), 1);
  const LinearInput hidden =
      activate(mlp_in(modulate(x, mlp_in.wants(x))), kTanhGelu, {}, mlp_out.wants(x));
  add_gated(x, modulate.gate, mlp_out(hidden), x);
}

void DoubleBlock::operator()(const at::Tensor& x, std::int64_t text_tokens,
                             const at::Tensor& image_modulation, const at::Tensor& text_modulation,
                             const Turns& turns) const {
  const std::int64_t image_tokens = x.size(0) - text_tokens;
  const at::Tensor attended = [&] {
    const at::Tensor query = at::empty_like(x);
    const at::Tensor key = at::empty_like(x);
    const auto values_of = [&](const Projections& qkv, const at::Tensor& modulation,
                               std::int64_t first, std::int64_t count) {
      const at::Tensor own = x.narrow(0, first, count);
      return qkv(Modulation::of(modulation, sizes_.width)(own, qkv.wants(own)),
                 turns.of_tokens(first, count),
                 {query.narrow(0, first, count), key.narrow(0, first, count), {}})
          .value;
    };
    const at::Tensor image = values_of(image_qkv_, image_modulation, text_tokens, image_tokens);
    const at::Tensor text = values_of(text_qkv_, text_modulation, 0, text_tokens);
    return attend({query, key, at::cat({text, image})}, sizes_);
  }();
  image_(x.narrow(0, text_tokens, image_tokens), attended.narrow(0, text_tokens, image_tokens),
         image_modulation);
  text_(x.narrow(0, 0, text_tokens), attended.narrow(0, 0, text_tokens), text_modulation);
  keep_in_range(x);
}

SingleBlock::SingleBlock(const Scope& scope, const FluxSizes& sizes)
    : sizes_(sizes),
      qkv_(scope / "attn", kImageNames, sizes),
      proj_mlp_(scope / "proj_mlp", sizes.width, sizes.mlp_width),
      proj_out_(scope / "proj_out", sizes.width + sizes.mlp_width, sizes.width) {}

void SingleBlock::operator()(const at::Tensor& x, const at::Tensor& modulation,
                             const Turns& turns) const {
  const Modulation modulate = Modulation::of(modulation, sizes_.width);
  const LinearInput joined = [&] {
    const LinearInput h = modulate(x, qkv_.wants(x));
    const at::Tensor attended = attend(qkv_(h, turns), sizes_);
    return activate(proj_mlp_(h), kTanhGelu, {.prefix = attended}, proj_out_.wants(x));
  }();
  add_gated(x, modulate.gate, proj_out_(joined), x);
  keep_in_range(x);
}

}  // namespace flyweight
