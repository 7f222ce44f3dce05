#pragma once

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// What becomes of values too large for f32, f16 or bf16. The 8-bit encodings always saturate.
enum class Overflow : std::uint8_t { kToInfinity, kSaturate };

/// Rewrites `source` in the encoding and scales of `target`, rounding to nearest even. INT8 stores
/// NaN as zero.
void convert(const MatrixView& source, const MutableMatrix& target, const ThreadPool& pool,
             Overflow overflow = Overflow::kToInfinity);

struct RowExtent {
  float finite_peak = 0;  ///< the largest finite magnitude
  bool has_nan = false;
  bool has_infinity = false;  ///< meaningful only without NaN
};

/// Fills `extents[row]` for each row.
void measure_rows(const MatrixView& source, RowExtent* extents, const ThreadPool& pool);

/// Sums of squares over one row.
struct RowDifference {
  float energy = 0;  ///< of the first matrix
  float difference_energy = 0;
};

void compare_rows(const MatrixView& a, const MatrixView& b, RowDifference* differences,
                  const ThreadPool& pool);

}  // namespace flyweight::kernels
