#pragma once

#include <optional>

#include "flyweight/kernels/cpu/product.h"
#include "flyweight/kernels/cpu/scratch.h"
#include "flyweight/kernels/cpu/thread_pool.h"

namespace flyweight::kernels {

/// Products in f32, with weights decoded in registers. For a few tokens it runs at the speed of
/// memory, and it takes any data, infinity and NaN included: neither function ever declines.
struct FloatProduct {
  /// Rows of f32, padded with zeros to whole chunks.
  struct Input {
    const float* values;
    std::int64_t stride;

    [[nodiscard]] Input from(std::int64_t token) const { return {values + token * stride, stride}; }
  };

  /// About what stays in the second-level cache while the weights stream past.
  static constexpr std::int64_t kMostTokens = 32;

  static std::optional<Input> prepare(const MatrixView& input, Scratch& scratch,
                                      const ThreadPool& pool);
  static bool multiply(const SumOfProducts<Input>& sum, const ThreadPool& pool);
};

}  // namespace flyweight::kernels
