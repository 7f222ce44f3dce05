// Rounding a weight with its adapters merged in.
#pragma once

#include "flyweight/kernels/jobs.h"

namespace flyweight::kernels {

/// start + up * down, which is computed a few rows at a time and never stored.
struct MergedValues {
  MatrixView start;
  std::int64_t rank = 0;
  const float* up = nullptr;    ///< [rows, rank]
  const float* down = nullptr;  ///< [rank, columns padded to kDownPadding]

  static constexpr std::int64_t kDownPadding = 64;
};

/// Finds each row's largest magnitude, or NaN if it has one.
struct MeasureMerged {
  MergedValues exact;
  float* peaks = nullptr;  ///< zeros at first
};

/// For one row, where D is exact − base and Q is the rounded result.
struct RoundingSums {
  float delta_energy = 0;  ///< |D|²
  float overlap = 0;       ///< (Q − base) · D
  float error_energy = 0;  ///< |Q − exact|²
  float peak = 0;          ///< the largest magnitude in codes, before saturating; NaN if any is
};

/// Rounds merged values into their stored form, and measures what that does to the delta.
struct RoundMerged {
  MergedValues exact;
  MatrixView base;
  MutableMatrix rounded;
  bool stochastic = false;
  std::uint32_t seed = 0;
  RoundingSums* sums = nullptr;  ///< one for each row, zeros at first
};

constexpr Extent extent_of(const MeasureMerged& job) {
  return {job.exact.start.rows, job.exact.start.columns};
}
constexpr Extent extent_of(const RoundMerged& job) { return {job.base.rows, job.base.columns}; }

}  // namespace flyweight::kernels
