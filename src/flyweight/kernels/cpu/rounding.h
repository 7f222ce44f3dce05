#pragma once

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// For one row, where D is exact − base and Q is the rounded result.
struct RoundingSums {
  float delta_energy = 0;  ///< |D|²
  float overlap = 0;       ///< (Q − base) · D
  float error_energy = 0;  ///< |Q − exact|²
  float peak = 0;          ///< the largest magnitude in codes, before saturating; NaN if any is
};

struct RoundingProblem {
  MatrixView exact;  ///< f32, unscaled
  MatrixView base;
  MutableMatrix rounded;
  bool stochastic = false;
  std::uint32_t seed = 0;
  std::int64_t first_row = 0;    ///< of these rows in the whole weight
  RoundingSums* sums = nullptr;  ///< one for each row
};

/// Rounds merged values into their stored form, and measures what that does to the delta.
void round_merged(const RoundingProblem& problem, const ThreadPool& pool);

}  // namespace flyweight::kernels
