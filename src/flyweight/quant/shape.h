#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <vector>

namespace flyweight {

/// Rows of a tensor seen as a matrix. A vector is a column; a scalar is one row.
inline std::int64_t row_count(c10::IntArrayRef shape) { return shape.empty() ? 1 : shape.front(); }

inline std::int64_t column_count(c10::IntArrayRef shape) {
  return shape.empty() ? 1 : c10::multiply_integers(shape.slice(1));
}

/// Whether two shapes are equal once dimensions of size one are left out.
inline bool same_apart_from_ones(c10::IntArrayRef a, c10::IntArrayRef b) {
  std::vector<std::int64_t> left = a.vec();
  std::vector<std::int64_t> right = b.vec();
  std::erase(left, 1);
  std::erase(right, 1);
  return left == right;
}

}  // namespace flyweight
