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

struct LinearProblem {
  MatrixView input;             ///< [tokens, in]
  MatrixView weight;            ///< [out, in]
  const float* bias = nullptr;  ///< [out], or null
  std::span<const LowRankView> low_rank;
  MutableMatrix output;  ///< [tokens, out], unscaled
};

/// output = input * (weight + low-rank terms)ᵀ + bias, straight from the stored codes.
void linear(const LinearProblem& problem, const ThreadPool& pool);

}  // namespace flyweight::kernels
