// The layers of our own models. Formats, adapters and streaming stay beneath them. Each computes in
// the type and on the device of its input.
#pragma once

#include "flyweight/models/scope.h"
#include "flyweight/ops/fused.h"

namespace flyweight {

/// A bias or a norm's gain, with its adapters. It is undefined if it was never given a weight.
class Vector {
 public:
  Vector() = default;
  Vector(const Scope& scope, std::string_view name, std::int64_t length,
         LayerKind layer = LayerKind::kNorm)
      : weight_(scope.take(name, {length}, layer)) {}

  [[nodiscard]] at::Tensor like(const at::Tensor& input) const;

 private:
  std::shared_ptr<LiveWeight> weight_;
};

enum class Bias : std::uint8_t { kWithout, kWith };

class Linear {
 public:
  Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, Bias bias = Bias::kWith);

  /// [tokens, inputs] to [tokens, outputs].
  at::Tensor operator()(const LinearInput& input) const;

  /// The 8-bit form that it would round as many tokens as `like` has to, if any.
  [[nodiscard]] NextFormat wants(const at::Tensor& like) const;

  /// Where its plan has it run.
  [[nodiscard]] at::Device device() const { return weight_->stored()->device(); }

 private:
  std::shared_ptr<LiveWeight> weight_;
  Vector bias_;
};

/// With a square kernel and a stride of one.
class Convolution {
 public:
  Convolution(const Scope& scope, std::int64_t inputs, std::int64_t outputs, std::int64_t size);

  /// [1, inputs, height, width]. The width is kept, and so is the height with `pads_height`.
  at::Tensor operator()(const at::Tensor& input, bool pads_height = true) const;

  [[nodiscard]] std::int64_t outputs() const { return outputs_; }
  /// How far it looks to each side.
  [[nodiscard]] std::int64_t reach() const { return reach_; }

 private:
  std::shared_ptr<LiveWeight> weight_;
  Vector bias_;
  std::int64_t outputs_, reach_;
};

class Embedding {
 public:
  /// As many entries as the file has.
  Embedding(const Scope& scope, std::int64_t width);

  /// [ids, width] on the CPU. Only those rows are read.
  at::Tensor operator()(std::span<const std::int64_t> ids) const;

  [[nodiscard]] std::int64_t entries() const { return entries_; }

  /// What a look-up may take besides its result: much, if an adapter needs the whole table.
  [[nodiscard]] std::int64_t scratch_bytes() const;

 private:
  [[nodiscard]] bool reads_by_rows() const;

  std::int64_t entries_;
  at::ScalarType type_;
  std::shared_ptr<LiveWeight> table_;
};

/// A LayerNorm, or an RMS norm if `norm` does not centre.
class AffineNorm {
 public:
  AffineNorm(const Scope& scope, std::int64_t width, Norm norm);

  LinearInput operator()(const at::Tensor& input, NextFormat next = {}) const {
    return normalize(input, norm_, weight_.like(input), bias_.like(input), next);
  }

 private:
  Norm norm_;
  Vector weight_, bias_;
};

/// An activation function, by the name that a transformers config gives it.
class NamedActivation {
 public:
  NamedActivation(const Config& config, const std::string& name);

  /// `gate` multiplies the result, if it is defined.
  LinearInput operator()(const at::Tensor& input, const at::Tensor& gate, NextFormat next) const;

 private:
  std::optional<Activation> fused_;
  at::Tensor (*other_)(const at::Tensor&) = nullptr;
};

/// Throws, naming `what`, if any value is NaN or infinite. Waits for the device.
void require_finite(const at::Tensor& values, std::string_view what);

}  // namespace flyweight
