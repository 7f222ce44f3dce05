#pragma once

#include <span>

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

constexpr std::int64_t kMostHeadWidth = 256;

/// All unscaled, and at most kMostHeadWidth wide. Every head of a call has the same sizes.
struct AttentionHead {
  MatrixView query;      ///< [queries, width]
  MatrixView key;        ///< [keys, width]
  MatrixView value;      ///< [keys, value width]
  MutableMatrix output;  ///< [queries, value width]
};

/// output = softmax(scale * query * keyᵀ) * value, with both products in int16.
///
/// Returns false, with the output unspecified, if the data is not finite or if rounding could
/// move the logits, or the output relative to its size, by more than `tolerance` (root mean
/// square).
bool attention(std::span<const AttentionHead> heads, float scale, float tolerance,
               const ThreadPool& pool);

}  // namespace flyweight::kernels
