#pragma once

#include <span>

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// Adds `scale * up * down` to a weight without ever forming it.
struct LowRankView {
  MatrixView down;  ///< [rank, in]
  MatrixView up;    ///< [out, rank]
  float scale = 1;
};

/// Adds the product of a weight with the token that lies `shift` further on.
struct ShiftedWeight {
  MatrixView weight;
  std::int64_t shift = 0;
};

struct LinearProblem {
  MatrixView input;             ///< [tokens, in]
  MatrixView weight;            ///< [out, in]
  const float* bias = nullptr;  ///< [out], or null
  std::span<const LowRankView> low_rank;
  MutableMatrix output;  ///< [tokens, out], unscaled
  /// By rising shift. The input has as many more rows than the output as the last one needs.
  std::span<const ShiftedWeight> shifted = {};
};

/// output = input * (weight + low-rank terms)ᵀ + bias, straight from the stored codes.
void linear(const LinearProblem& problem, const ThreadPool& pool);

}  // namespace flyweight::kernels
