// How rows are dealt to a device's threads.
#pragma once

#include <algorithm>
#include <bit>

#include "flyweight/kernels/jobs.h"

namespace flyweight::kernels::cuda {

constexpr int kLanes = 8;  ///< consecutive values for one thread: 16 bytes of bf16
constexpr int kWarpThreads = 32;
constexpr int kBlockThreads = 128;

/// Each row goes to a team, which is a part of a warp or else a whole block.
struct Geometry {
  std::int64_t rows;
  int team_threads;

  [[nodiscard]] constexpr int rows_in_block() const { return kBlockThreads / team_threads; }
  [[nodiscard]] constexpr std::int64_t blocks() const { return ceil_div(rows, rows_in_block()); }
};

constexpr Geometry geometry_for(Extent extent) {
  const auto vectors = static_cast<std::uint64_t>(ceil_div(extent.columns, kLanes));
  return {extent.columns == 0 ? 0 : extent.rows,
          vectors >= kBlockThreads
              ? kBlockThreads
              : std::min(static_cast<int>(std::bit_ceil(vectors)), int{kWarpThreads})};
}

/// The lanes of a warp that belong to a thread's group of `width`, which is a power of two.
constexpr std::uint32_t warp_mask(int thread, int width) {
  return ~std::uint32_t{0} >> (kWarpThreads - width) << (thread & (kWarpThreads - 1) & -width);
}

}  // namespace flyweight::kernels::cuda
