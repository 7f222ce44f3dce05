#pragma once

#include <optional>

#include "flyweight/kernels/jobs.h"
#include "flyweight/quant/weight.h"

namespace flyweight {

/// The 8-bit form that a fast product wants its input in.
struct TokenFormat {
  at::ScalarType code_type;
  std::int32_t rotation = 1;

  bool operator==(const TokenFormat&) const = default;
};

/// Tokens in 8 bits, each with a scale.
class RoundedInput {
 public:
  /// Uninitialised, for tokens like `values` [tokens, width].
  RoundedInput(const at::Tensor& values, TokenFormat format);

  [[nodiscard]] TokenFormat format() const { return format_; }
  /// [tokens, width], and perhaps some rows of padding.
  [[nodiscard]] const at::Tensor& codes() const { return codes_; }
  [[nodiscard]] const at::Tensor& scales() const { return scales_; }

  /// For a kernel to fill.
  [[nodiscard]] kernels::RoundedTokens view() const;

 private:
  TokenFormat format_;
  at::Tensor codes_, scales_;
};

/// The input of one or more linear layers. It keeps its 8-bit form, which the layers then share,
/// and which the operation that made it may have written in the same pass. For one thread.
class LinearInput {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): any tensor is an input
  LinearInput(at::Tensor values, std::optional<RoundedInput> rounded = std::nullopt)
      : values_(std::move(values)), rounded_(std::move(rounded)) {}

  [[nodiscard]] const at::Tensor& values() const { return values_; }
  [[nodiscard]] const RoundedInput& rounded(TokenFormat format) const;

 private:
  at::Tensor values_;
  mutable std::optional<RoundedInput> rounded_;
};

/// [tokens, last dimension].
at::Tensor as_tokens(const at::Tensor& tensor);

/// The same, with each token's values next to each other, as kernels read them.
at::Tensor as_kernel_tokens(const at::Tensor& tensor);

}  // namespace flyweight
