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

/// start + up * down, which is computed a few rows at a time and never stored.
struct MergedValues {
  MatrixView start;
  std::int64_t rank = 0;
  const float* up = nullptr;    ///< [rows, rank]
  const float* down = nullptr;  ///< [rank, columns padded to kDownPadding]

  static constexpr std::int64_t kDownPadding = 64;
  static constexpr int kTileRows = 4;
};

/// Raises `peaks[row]` to the row's largest magnitude, or to NaN if it has one.
void measure_merged(const MergedValues& exact, float* peaks, const ThreadPool& pool);

struct RoundingProblem {
  MergedValues exact;
  MatrixView base;
  MutableMatrix rounded;
  bool stochastic = false;
  std::uint32_t seed = 0;
  RoundingSums* sums = nullptr;  ///< one for each row
};

/// Rounds merged values into their stored form, and measures what that does to the delta.
void round_merged(const RoundingProblem& problem, const ThreadPool& pool);

}  // namespace flyweight::kernels
