// Presents tensors and torch's thread pool to the kernels, which know nothing of torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight {

kernels::ThreadPool torch_threads();

/// Whether the CPU kernels can read this tensor's elements.
bool kernels_can_read(const at::Tensor& tensor);

/// A CPU tensor as [first dimension, the rest], where the rest is contiguous. `scales` is f32 with
/// one value or one a row, or undefined. Both must outlive the result.
kernels::MutableMatrix as_matrix(const at::Tensor& codes, const at::Tensor& scales = {});

/// An uninitialised CPU tensor for a kernel to fill.
at::Tensor kernel_output(at::IntArrayRef shape, at::ScalarType type);

/// The same for a weight. A large one returns to the system when it is freed, so that making and
/// dropping weights cannot grow the heap past a budget.
at::Tensor weight_storage(at::IntArrayRef shape, at::ScalarType type);

/// Rows of a tensor seen as a matrix. A vector is a column; a scalar is one row.
inline std::int64_t row_count(at::IntArrayRef shape) { return shape.empty() ? 1 : shape.front(); }

inline std::int64_t column_count(at::IntArrayRef shape) {
  return shape.empty() ? 1 : c10::multiply_integers(shape.slice(1));
}

}  // namespace flyweight
