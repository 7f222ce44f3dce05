#pragma once

#include <cstddef>
#include <cstdint>

namespace flyweight::kernels {

/// How one element is stored. E4M3 is the "fn" variant: no infinity, largest value 448.
enum class Encoding : std::uint8_t { kF32, kF16, kBF16, kE4M3, kE5M2, kInt8 };

/// A borrowed row-major matrix whose element (r, c) is `scale(r)` times the stored code.
/// The data need not be aligned.
template <class Byte>
struct BasicMatrix {
  Byte* data = nullptr;
  Encoding encoding = Encoding::kF32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride_bytes = 0;
  const float* scales = nullptr;  ///< null means 1
  std::int64_t scale_stride = 0;  ///< 0 for one scale, 1 for a scale per row

  [[nodiscard]] Byte* row(std::int64_t r) const { return data + r * row_stride_bytes; }

  [[nodiscard]] float scale(std::int64_t r) const {
    return scales == nullptr ? 1.0F : scales[r * scale_stride];
  }

  [[nodiscard]] BasicMatrix slice(std::int64_t first_row, std::int64_t count) const {
    BasicMatrix part = *this;
    part.data = row(first_row);
    part.rows = count;
    if (scales != nullptr) part.scales += first_row * scale_stride;
    return part;
  }

  [[nodiscard]] BasicMatrix<const Byte> view() const {
    return {data, encoding, rows, columns, row_stride_bytes, scales, scale_stride};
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
