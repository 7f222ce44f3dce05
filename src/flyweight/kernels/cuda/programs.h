// What one thread does for each job. The device runs this, and tests run it on host threads.
#pragma once

#include "flyweight/kernels/cuda/launch.h"
#include "flyweight/kernels/cuda/team.h"
#include "flyweight/kernels/random_bits.h"

namespace flyweight::kernels::cuda {

#include "flyweight/kernels/jobs-inl.h"

/// A vector of a weight, fetched but not yet decoded, so that several can be under way at once.
template <Encoding kEncoding, bool kHasBlocks = has_blocks(kEncoding)>
struct Fetched {
  CodesOf<kEncoding> codes;
  float scale;

  FLYWEIGHT_INLINE static Fetched at(const MatrixView& matrix, std::int64_t row,
                                     std::int64_t column) {
    return {CodesOf<kEncoding>::at(matrix, row, column),
            column < matrix.columns ? matrix.scale(row, column) : 0};
  }
  [[nodiscard]] FLYWEIGHT_INLINE Floats values() const {
    return widen<kEncoding>(codes) * splat(scale);
  }
};

template <Encoding kEncoding>
struct Fetched<kEncoding, true> {
  Floats decoded;

  FLYWEIGHT_INLINE static Fetched at(const MatrixView& matrix, std::int64_t row,
                                     std::int64_t column) {
    if (column >= matrix.columns) return {splat(0)};
    constexpr int kBlockValues = block_size(kEncoding).values;
    const auto* block =
        reinterpret_cast<BlockBytes>(matrix.row(row) + bytes_for(kEncoding, column));
    return {block_values<kEncoding>(block, static_cast<int>(column & (kBlockValues - 1)))};
  }
  [[nodiscard]] FLYWEIGHT_INLINE Floats values() const { return decoded; }
};

template <Encoding kEncoding>
struct DecodeAs : Decode {};

template <class Team, Encoding kEncoding>
FLYWEIGHT_INLINE void run_row(const Team& team, const DecodeAs<kEncoding>& job, std::int64_t row) {
  constexpr int kAhead = 2;  // one vector of 8-bit codes a thread is too little to fill the bus
  team.template for_each_turn<kAhead>(job.source.columns, [&](std::int64_t column) {
    Fetched<kEncoding> fetched[kAhead];
    FLYWEIGHT_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      fetched[i] = Fetched<kEncoding>::at(job.source, row, column + i * team.stride());
    }
    FLYWEIGHT_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      store(team.rotated(fetched[i].values(), job.source.rotation), job.target, row,
            column + i * team.stride());
    }
  });
}

/// Of any matrix. Every thread of the team must ask.
template <class Team>
FLYWEIGHT_INLINE Floats values_at(const Team& team, const MatrixView& matrix, std::int64_t row,
                                  std::int64_t column) {
  Floats values = splat(0);
  with_encoding<Encoding::kF32>(matrix.encoding, [&]<Encoding kEncoding>(EncodingTag<kEncoding>) {
    values = Fetched<kEncoding>::at(matrix, row, column).values();
  });
  return team.rotated(values, matrix.rotation);
}

/// The low-rank term, summed in the order in which the CPU sums it.
FLYWEIGHT_INLINE Floats delta_at(const MergedValues& exact, std::int64_t row, std::int64_t column) {
  Floats sum = splat(0);
  const std::int64_t width = round_up(exact.start.columns, MergedValues::kDownPadding);
  const MatrixView down{reinterpret_cast<const std::byte*>(exact.down), Encoding::kF32, exact.rank,
                        width, width * 4};
  for (std::int64_t k = 0; k < exact.rank; ++k) {
    const float up = exact.up[row * exact.rank + k];
    const Floats downs = load(down, k, column);
    sum = each_lane([&](int i) { return fmaf(up, downs.lane[i], sum.lane[i]); });
  }
  return sum;
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const MeasureMerged& job, std::int64_t row) {
  Floats peaks = splat(0);
  team.for_each_turn(job.exact.start.columns, [&](std::int64_t column) {
    peaks = larger_magnitude(
        peaks, values_at(team, job.exact.start, row, column) + delta_at(job.exact, row, column));
  });
  const float peak = team.largest(largest_of(peaks));
  if (team.leads()) job.peaks[row] = peak;
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const RoundMerged& job, std::int64_t row) {
  const Floats scale = splat(job.rounded.scale(row));
  const Grid grid = grid_of(job.rounded.encoding);
  const bool stochastic = job.stochastic && job.rounded.encoding != Encoding::kF32;
  const std::uint32_t key = row_key(job.seed, row);
  RoundingSums own;
  team.for_each_turn(job.base.columns, [&](std::int64_t column) {
    const Floats exact =
        values_at(team, job.exact.start, row, column) + delta_at(job.exact, row, column);
    Floats codes = exact / scale;
    own.peak = larger_magnitude(own.peak, largest_of(codes));
    if (stochastic) {
      codes = each_lane([&](int i) {
        return round_at_random(codes.lane[i], grid, random_fraction(key, column + i));
      });
    }
    with_encoding<Encoding::kF32, Encoding::kInt8>(
        job.rounded.encoding, [&]<Encoding kEncoding>(EncodingTag<kEncoding>) {
          const CodesOf<kEncoding> stored = narrow<kEncoding>(codes);
          stored.put(job.rounded, row, column);
          codes = widen<kEncoding>(stored);
        });
    const Floats delta = exact - values_at(team, job.base, row, column);
    const Floats error = codes * scale - exact;
    own.delta_energy += sum_of(delta * delta);
    own.overlap += sum_of((delta + error) * delta);
    own.error_energy += sum_of(error * error);
  });
  const RoundingSums sums{team.sum(own.delta_energy), team.sum(own.overlap),
                          team.sum(own.error_energy), team.largest(own.peak)};
  if (team.leads()) job.sums[row] = sums;
}

template <class Thread, class Job>
FLYWEIGHT_INLINE void run_thread(const Thread& thread, const Job& job, Geometry geometry) {
  const Team team(thread, geometry.team_threads);
  if (team.row() < geometry.rows) run_row(team, job, team.row());
}

/// Calls `start(job, geometry)` with the job in the type that has its own kernel.
template <class Start>
void with_kernel(const Job& any, const Start& start) {
  const auto start_if_any = [&](const auto& job) {
    if (const Geometry geometry = geometry_for(extent_of(job)); geometry.rows > 0)
      start(job, geometry);
  };
  std::visit(
      [&]<class Kind>(const Kind& job) {
        if constexpr (std::is_same_v<Kind, RowJob>) {
          std::visit(start_if_any, job);
        } else if constexpr (std::is_same_v<Kind, Decode>) {
          with_encoding<Encoding::kF32>(job.source.encoding,
                                        [&]<Encoding kEncoding>(EncodingTag<kEncoding>) {
                                          start_if_any(DecodeAs<kEncoding>{job});
                                        });
        } else {
          start_if_any(job);
        }
      },
      any);
}

}  // namespace flyweight::kernels::cuda
