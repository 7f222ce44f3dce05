#pragma once

#include <cstddef>
#include <cstdint>

#include "flyweight/kernels/encoding.h"

namespace flyweight::kernels {

constexpr std::int64_t kLeastTileColumns = 16;
constexpr std::int64_t kMostRotation = 256;

/// A borrowed row-major matrix whose values are its codes times their scales, and then rotated.
/// The data need not be aligned.
template <class Byte>
struct BasicMatrix {
  Byte* data = nullptr;
  Encoding encoding = Encoding::kF32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride_bytes = 0;
  const float* scales = nullptr;  ///< null means 1
  std::int64_t scale_stride = 0;  ///< from row to row, or from tile to tile downwards
  /// If not 0, each tile of this size has a scale. The columns are a multiple of kLeastTileColumns.
  std::int32_t tile_rows = 0, tile_columns = 0;
  /// Each run of this many values is multiplied by the regular Hadamard matrix, which is its own
  /// inverse. A power of four.
  std::int32_t rotation = 1;

  [[nodiscard]] constexpr Byte* row(std::int64_t r) const { return data + r * row_stride_bytes; }

  [[nodiscard]] constexpr float scale(std::int64_t r, std::int64_t column = 0) const {
    if (scales == nullptr) return 1;
    if (tile_columns == 0) return scales[r * scale_stride];
    return scales[static_cast<std::int32_t>(r) / tile_rows * scale_stride +
                  static_cast<std::int32_t>(column) / tile_columns];
  }

  /// Whether a value takes more than its own code and its row's scale. Kernels never write these.
  [[nodiscard]] constexpr bool is_packed() const {
    return has_blocks(encoding) || tile_columns != 0 || rotation != 1;
  }

  /// Not for tiles.
  [[nodiscard]] constexpr BasicMatrix slice(std::int64_t first_row, std::int64_t count) const {
    BasicMatrix part = *this;
    part.data = row(first_row);
    part.rows = count;
    if (scales != nullptr) part.scales += first_row * scale_stride;
    return part;
  }

  /// Not for packed matrices.
  [[nodiscard]] constexpr BasicMatrix columns_from(std::int64_t first, std::int64_t count) const {
    BasicMatrix part = *this;
    part.data += first * block_size(encoding).bytes;
    part.columns = count;
    return part;
  }

  [[nodiscard]] constexpr BasicMatrix<const Byte> view() const {
    return {data,   encoding,     rows,      columns,      row_stride_bytes,
            scales, scale_stride, tile_rows, tile_columns, rotation};
  }
};

using MatrixView = BasicMatrix<const std::byte>;
using MutableMatrix = BasicMatrix<std::byte>;

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace flyweight::kernels
