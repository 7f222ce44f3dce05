#include "flyweight/kernels/cpu/jobs.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/jobs.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

// After Highway's own header.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {
namespace {

/// Highway's own holds up to 104.
HWY_INLINE Floats exp_of(Floats x) { return hn::Exp(F32(), hn::Min(x, splat(100.0F))); }
HWY_INLINE Floats swap_pairs(Floats x) { return hn::Reverse2(F32(), x); }

HWY_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return floats_of(hn::Max(bits_of(hn::Abs(a)), bits_of(hn::Abs(b))));
}

HWY_INLINE float largest_of(Floats magnitudes) {
  return hn::GetLane(floats_of(hn::MaxOfLanes(I32(), bits_of(magnitudes))));
}

HWY_INLINE Floats zero_from(Floats x, int64_t lane) {
  return HWY_LIKELY(lane >= kLanes) ? x : hn::IfThenElseZero(hn::FirstN(F32(), lane), x);
}

template <class Codec>
HWY_INLINE Floats load_with(const MatrixView& matrix, int64_t row, int64_t column) {
  const std::byte* data = matrix.row(row) + column * Codec::kBytes;
  return HWY_LIKELY(column + kLanes <= matrix.columns)
             ? Codec::widen(data)
             : load_partial<Codec>(data, matrix.columns - column).low;
}

HWY_INLINE Floats load(const MatrixView& matrix, int64_t row, int64_t column) {
  if (matrix.encoding == Encoding::kF32) return load_with<F32Codec>(matrix, row, column);
  if (matrix.encoding == Encoding::kBF16) return load_with<BF16Codec>(matrix, row, column);
  return load_with<F16Codec>(matrix, row, column);
}

HWY_INLINE Floats load_int32(const MatrixView& matrix, int64_t row, int64_t column) {
  return hn::ConvertTo(F32(), bits_of(load_with<F32Codec>(matrix, row, column)));
}

HWY_INLINE void store(Floats values, const MutableMatrix& matrix, int64_t row, int64_t column) {
  with_codec(matrix.encoding, [&]<class Codec>(Codec) {
    store_within<Codec>(values, matrix.row(row), column, matrix.columns);
  });
}

/// A row is one thread's.
struct Team {
  template <class Body>
  HWY_INLINE void for_each_vector(int64_t columns, const Body& body) const {
    for (int64_t column = 0; column < columns; column += kLanes) body(column);
  }

  template <class Body>
  HWY_INLINE void for_each_rotated(const MatrixView& matrix, int64_t row, const Body& body) const {
    if (matrix.rotation == 1) {
      for_each_vector(matrix.columns,
                      [&](int64_t column) { body(column, load(matrix, row, column)); });
      return;
    }
    for_each_chunk<Packed>(matrix, row, 0, matrix.columns, [&](int64_t column, const Chunk& chunk) {
      body(column, chunk.low);
      body(column + kLanes, chunk.high);
    });
  }

  static float sum(float own) { return own; }
  static float largest(float own) { return own; }
  static void synchronize() {}
  static bool leads() { return true; }
};

#include "flyweight/kernels/jobs-inl.h"

/// Takes a copy, which no store can alias.
template <class Job>
HWY_NOINLINE HWY_FLATTEN void run_on_copy(const Job job, int64_t row) {
  run_row(Team(), job, row);
}

}  // namespace

void run_job_row(const RowJob& job, int64_t row) {
  std::visit([row](const auto& known) { run_on_copy(known, row); }, job);
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(run_job_row);

void run(const RowJob& job, const ThreadPool& pool) {
  const Extent extent = std::visit([](const auto& known) { return extent_of(known); }, job);
  pool.for_each_row(extent.rows, extent.columns,
                    [&](std::int64_t row, int) { HWY_DYNAMIC_DISPATCH(run_job_row)(job, row); });
}

}  // namespace flyweight::kernels
#endif
