#include "flyweight/kernels/cpu/rounding.h"

#include <algorithm>
#include <cmath>

#include "flyweight/kernels/random_bits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/rounding.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int64_t kRunValues = 1024;
constexpr int kTileRows = 4;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

/// `random_fraction` for kLanes columns.
HWY_INLINE Floats random_fractions(std::uint32_t key_of_row, int64_t column) {
  const hn::RebindToUnsigned<F32> u32;
  auto bits =
      hn::Add(hn::Iota(u32, 0), hn::Set(u32, key_of_row + static_cast<std::uint32_t>(column)));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(u32, kMixFirst));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<15>(bits)), hn::Set(u32, kMixSecond));
  const Floats whole =
      hn::ConvertTo(F32(), hn::BitCast(I32(), hn::ShiftRight<32 - kRandomBits>(bits)));
  return hn::Mul(hn::Add(whole, splat(0.5F)), splat(1.0F / (1 << kRandomBits)));
}

/// Moves each value to one of its two neighbours on the grid, the nearer the likelier.
template <class Codec>
HWY_INLINE Floats round_at_random(Floats values, Floats fractions) {
  const Floats magnitude = hn::Abs(values);
  const Floats binade = floats_of(hn::And(bits_of(magnitude), splat(0x7F800000)));
  const Floats step =
      hn::Max(hn::Mul(binade, splat(Codec::kGrid.relative_step)), splat(Codec::kGrid.least_step));
  const Floats inverse_step =
      floats_of(hn::Sub(splat(254 << 23), bits_of(step)));  // a power of two
  const Floats steps = hn::Floor(hn::Add(hn::Mul(magnitude, inverse_step), fractions));
  return hn::CopySign(hn::Mul(steps, step), values);
}

template <class Codec>
HWY_NOINLINE void decode_run(const MatrixView& matrix, int64_t row, int64_t first, int64_t count,
                             float* values) {
  const Floats gain = splat(gain_of<Codec>(matrix, row));
  for_each_chunk<Codec>(matrix, row, first, count, [&](int64_t offset, const Chunk& chunk) {
    hn::Store(hn::Mul(chunk.low, gain), F32(), values + offset);
    hn::Store(hn::Mul(chunk.high, gain), F32(), values + offset + kLanes);
  });
}

using Run = float[kRunValues];

HWY_INLINE void decode_run(const MatrixView& matrix, int64_t row, int64_t first, int64_t count,
                           Run& values) {
  with_reader(matrix,
              [&]<class Codec>(Codec) { decode_run<Codec>(matrix, row, first, count, values); });
}

/// Adds up * down to a tile of `values`, whose rows are `rows` of the whole.
HWY_INLINE void add_low_rank(const MergedValues& merged, const int64_t (&rows)[kTileRows],
                             const float* down, int64_t offset, Run (&values)[kTileRows]) {
  const int64_t down_stride = round_up(merged.start.columns, MergedValues::kDownPadding);
  Floats sums[kTileRows][kTileVectors];
  HWY_UNROLL(16)
  for (int i = 0; i < kTileRows * kTileVectors; ++i)
    sums[i / kTileVectors][i % kTileVectors] = splat(0.0F);
  for (int64_t k = 0; k < merged.rank; ++k) {
    HWY_UNROLL(16)
    for (int i = 0; i < kTileRows * kTileVectors; ++i) {
      const int r = i / kTileVectors;
      const int v = i % kTileVectors;
      sums[r][v] =
          hn::MulAdd(splat(merged.up[rows[r] * merged.rank + k]),
                     hn::LoadU(F32(), down + k * down_stride + offset + v * kLanes), sums[r][v]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kTileRows * kTileVectors; ++i) {
    float* value = values[i / kTileVectors] + offset + i % kTileVectors * kLanes;
    hn::Store(hn::Add(hn::Load(F32(), value), sums[i / kTileVectors][i % kTileVectors]), F32(),
              value);
  }
}

/// Calls `body(row, first column, count, values)` over kTileRows rows from `first_row` on.
template <class Body>
HWY_INLINE void for_each_run(const MergedValues& merged, int64_t first_row, const Body& body) {
  const MatrixView& start = merged.start;
  int64_t rows[kTileRows];
  for (int r = 0; r < kTileRows; ++r) rows[r] = std::min(first_row + r, start.rows - 1);
  HWY_ALIGN Run values[kTileRows] = {};
  for (int64_t first = 0; first < start.columns; first += kRunValues) {
    const int64_t count = std::min(kRunValues, start.columns - first);
    for (int r = 0; r < kTileRows; ++r) decode_run(start, rows[r], first, count, values[r]);
    for (int64_t offset = 0; merged.rank > 0 && offset < count; offset += kTileVectors * kLanes) {
      add_low_rank(merged, rows, merged.down + first, offset, values);
    }
    for (int r = 0; r < kTileRows && first_row + r < start.rows; ++r)
      body(rows[r], first, count, values[r]);
  }
}

/// Magnitudes order as their bits do, with NaN on top.
HWY_INLINE void raise_peak(Ints magnitude_bits, float& peak) {
  const Ints both = hn::Max(magnitude_bits, bits_of(splat(peak)));
  peak = hn::GetLane(floats_of(hn::MaxOfLanes(I32(), both)));
}

void measure_tile(const MergedValues& exact, int64_t first_row, float* peaks) {
  for_each_run(exact, first_row, [&](int64_t row, int64_t, int64_t count, const Run& values) {
    Ints peak = splat(0);
    for (int64_t i = 0; i < count; i += kLanes)
      peak = hn::Max(peak, bits_of(hn::Abs(hn::Load(F32(), values + i))));
    raise_peak(peak, peaks[row]);
  });
}

template <class Codec>
HWY_NOINLINE void round_run(const RoundMerged& problem, int64_t row, int64_t first, int64_t count,
                            const Run& exact) {
  const std::uint32_t key = row_key(problem.seed, row);
  const Floats scale = splat(problem.rounded.scale(row));
  const bool stochastic = problem.stochastic && Codec::kBytes < 4;
  std::byte* codes_of_row = problem.rounded.row(row);
  Ints peak = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats codes = hn::Div(hn::Load(F32(), exact + i), scale);
    peak = hn::Max(peak, bits_of(hn::Abs(codes)));
    if (stochastic) codes = round_at_random<Codec>(codes, random_fractions(key, first + i));
    store_within<Codec>(codes, codes_of_row, first + i, first + count);
  }

  HWY_ALIGN Run base;
  HWY_ALIGN Run rounded;
  decode_run(problem.base, row, first, count, base);
  decode_run<Codec>(problem.rounded.view(), row, first, count, rounded);
  Floats delta_energy = splat(0.0F);
  Floats overlap = splat(0.0F);
  Floats error_energy = splat(0.0F);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats delta = hn::Sub(hn::Load(F32(), exact + i), hn::Load(F32(), base + i));
    const Floats error = hn::Sub(hn::Load(F32(), rounded + i), hn::Load(F32(), exact + i));
    delta_energy = hn::MulAdd(delta, delta, delta_energy);
    overlap = hn::MulAdd(hn::Add(delta, error), delta, overlap);
    error_energy = hn::MulAdd(error, error, error_energy);
  }
  RoundingSums& sums = problem.sums[row];
  sums.delta_energy += sum_of(delta_energy);
  sums.overlap += sum_of(overlap);
  sums.error_energy += sum_of(error_energy);
  raise_peak(peak, sums.peak);
}

void round_tile(const RoundMerged& problem, int64_t first_row) {
  for_each_run(problem.exact, first_row,
               [&](int64_t row, int64_t first, int64_t count, const Run& exact) {
                 with_codec(problem.rounded.encoding, [&]<class Codec>(Codec) {
                   round_run<Codec>(problem, row, first, count, exact);
                 });
               });
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(measure_tile);
HWY_EXPORT(round_tile);

namespace {

template <class Body>
void for_each_tile(const MatrixView& matrix, const ThreadPool& pool, const Body& body) {
  constexpr std::int64_t kRows = HWY_NAMESPACE::kTileRows;
  pool.for_each_row(ceil_div(matrix.rows, kRows), matrix.columns * kRows,
                    [&](std::int64_t tile, int) { body(tile * kRows); });
}

}  // namespace

void run(const MeasureMerged& job, const ThreadPool& pool) {
  for_each_tile(job.exact.start, pool, [&](std::int64_t row) {
    HWY_DYNAMIC_DISPATCH(measure_tile)(job.exact, row, job.peaks);
  });
}

void run(const RoundMerged& problem, const ThreadPool& pool) {
  for_each_tile(problem.base, pool,
                [&](std::int64_t row) { HWY_DYNAMIC_DISPATCH(round_tile)(problem, row); });
}

}  // namespace flyweight::kernels
#endif
