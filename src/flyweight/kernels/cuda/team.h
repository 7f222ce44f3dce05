#pragma once

#include "flyweight/kernels/cuda/vectors.h"

namespace flyweight::kernels::cuda {

/// The threads that share a row, as one of them sees it. `Thread` is the hardware, or a model of
/// it:
///
///   block(), index()                       within the grid, and within the block
///   exchange(value, distance, width)       the value of thread `index ^ distance`, among `width`
///   meet(width)                            waits for `width` threads: some of a warp, or the block
///   shared()                               a float for each warp of the block
template <class Thread>
class Team {
 public:
  FLYWEIGHT_INLINE Team(const Thread& thread, int threads)
      : thread_(thread),
        threads_(threads),
        in_warp_(threads < kWarpThreads ? threads : kWarpThreads),
        rank_(thread.index() & (threads - 1)) {}

  [[nodiscard]] FLYWEIGHT_INLINE std::int64_t row() const {
    return std::int64_t{thread_.block()} * (kBlockThreads / threads_) + thread_.index() / threads_;
  }
  [[nodiscard]] FLYWEIGHT_INLINE bool leads() const { return rank_ == 0; }
  /// From one of a thread's vectors to its next.
  [[nodiscard]] FLYWEIGHT_INLINE int stride() const { return threads_ * kLanes; }
  FLYWEIGHT_INLINE void synchronize() const { thread_.meet(threads_); }

  template <class Body>
  FLYWEIGHT_INLINE void for_each_vector(std::int64_t columns, const Body& body) const {
    for (std::int64_t column = rank_ * kLanes; column < columns; column += stride()) body(column);
  }

  /// The same, but every thread takes every turn, even past the row's end, so that `body` may call
  /// `rotated`. A turn covers kVectors of the thread's vectors.
  template <int kVectors = 1, class Body>
  FLYWEIGHT_INLINE void for_each_turn(std::int64_t columns, const Body& body) const {
    for (std::int64_t first = 0; first < columns; first += kVectors * stride()) {
      body(first + rank_ * kLanes);
    }
  }

  template <class Body>
  FLYWEIGHT_INLINE void for_each_rotated(const MatrixView& matrix, std::int64_t row,
                                         const Body& body) const {
    for_each_turn(matrix.columns, [&](std::int64_t column) {
      body(column, rotated(load(matrix, row, column), matrix.rotation));
    });
  }

  /// A warp's vectors make the widest group.
  [[nodiscard]] FLYWEIGHT_INLINE Floats rotated(Floats x, std::int32_t rotation) const {
    static_assert(kMostRotation == kWarpThreads * kLanes);
    if (rotation > 1) x = rotate_digit<1>(x);
    if (rotation > 4) x = rotate_digit<4>(x);
    if (rotation > 16) x = rotate_digit<16>(x);
    if (rotation > 64) x = rotate_digit<64>(x);
    return x;
  }

  [[nodiscard]] FLYWEIGHT_INLINE float sum(float own) const {
    return reduce(own, [](float a, float b) { return a + b; });
  }
  [[nodiscard]] FLYWEIGHT_INLINE float largest(float own) const {
    return reduce(own, [](float a, float b) { return larger_magnitude(a, b); });
  }

 private:
  /// The values at column ^ kDistance.
  template <int kDistance>
  [[nodiscard]] FLYWEIGHT_INLINE Floats partner(Floats x) const {
    return each_lane([&](int i) {
      if constexpr (kDistance < kLanes) {
        return x.lane[i ^ kDistance];
      } else {
        return thread_.exchange(x.lane[i], kDistance / kLanes, in_warp_);
      }
    });
  }

  /// y[i] = x[i] + x[i ^ s] + x[i ^ 2s] − x[i ^ 3s], halved.
  template <int kStride>
  [[nodiscard]] FLYWEIGHT_INLINE Floats rotate_digit(Floats x) const {
    const Floats near = partner<kStride>(x);
    return (x + near + partner<2 * kStride>(x - near)) * splat(0.5F);
  }

  /// Every thread gets the same bits.
  template <class Combine>
  [[nodiscard]] FLYWEIGHT_INLINE float reduce(float value, const Combine& combine) const {
    for (int distance = in_warp_ / 2; distance > 0; distance /= 2) {
      value = combine(value, thread_.exchange(value, distance, in_warp_));
    }
    if (threads_ <= kWarpThreads) return value;
    float* of_warps = thread_.shared();
    if (rank_ % kWarpThreads == 0) of_warps[rank_ / kWarpThreads] = value;
    synchronize();
    value = of_warps[0];
    for (int warp = 1; warp < kBlockThreads / kWarpThreads; ++warp)
      value = combine(value, of_warps[warp]);
    synchronize();  // before the next reduction writes there
    return value;
  }

  Thread thread_;
  int threads_, in_warp_, rank_;
};

}  // namespace flyweight::kernels::cuda
