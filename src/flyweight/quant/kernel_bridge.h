// Presents tensors and torch's thread pool to the kernels, which know nothing of torch.
#pragma once

#include <ATen/core/Tensor.h>

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"
#include "flyweight/quant/weight.h"

namespace flyweight {

kernels::ThreadPool torch_threads();

/// Calls `task(0)` to `task(count - 1)` on torch's threads, for work that may throw. The first
/// task's exception is passed on.
void run_tasks(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Whether the CPU kernels can read this tensor's elements.
bool kernels_can_read(const at::Tensor& tensor);

/// Whether its device's kernels can read all of this weight's values, in order.
bool kernels_can_decode(const Weight& weight);

/// Whether they can read it row by row.
inline bool kernels_can_read(const Weight& weight) {
  return kernels_can_decode(weight) && weight.has_whole_rows();
}

/// The weight if they can, and else its values in f32.
inline Weight readable(const Weight& weight) {
  return kernels_can_read(weight) ? weight : Weight(weight.decode(at::kFloat));
}

/// A tensor as [first dimension, the rest], where the rest is contiguous. It must outlive the
/// result.
kernels::MutableMatrix as_matrix(const at::Tensor& tensor);

/// The same to be read, or a matrix without data if the tensor is undefined.
kernels::MatrixView view_of(const at::Tensor& tensor);

/// If its blocks straddle rows, each block is a row.
kernels::MutableMatrix as_matrix(const Weight& weight);

/// An uninitialised tensor for a kernel to fill. On a GPU it is memory that torch reuses.
at::Tensor kernel_output(at::IntArrayRef shape, at::ScalarType type, at::Device device = at::kCPU);

/// From this size on, `weight_storage` has its pages to itself.
constexpr std::int64_t kLeastOwnPagesBytes = 1 << 18;

/// `kernel_output` for a weight. A large one returns to the system when it is freed, so that making
/// and dropping weights cannot grow the heap past a budget.
at::Tensor weight_storage(at::IntArrayRef shape, at::ScalarType type, at::Device device = at::kCPU);

}  // namespace flyweight
