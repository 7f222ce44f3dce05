// Work that is done row by row, in one pass over memory. Every back end runs these from one source,
// jobs-inl.h. Unless a comment says otherwise, matrices are f32, f16 or bf16 with no scales, and a
// matrix without data is left out.
#pragma once

#include <variant>

#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// Rounds each token to 8 bits, with the scale that maps its largest magnitude to the largest code.
/// A token that is not finite gets a scale that is not finite.
struct RoundedTokens {
  MutableMatrix codes = {};   ///< E4M3 or INT8
  float* scales = nullptr;    ///< one for each token
  std::int32_t rotation = 1;  ///< applied first
};

struct RoundTokens {
  MatrixView input;
  RoundedTokens rounded;
};

/// output = product * token's scale * weight row's scale + bias + addend.
struct FinishProduct {
  MatrixView product;
  bool product_is_int32 = false;  ///< and called f32
  const float* token_scales = nullptr;
  MatrixView weight_scales;  ///< [1, 1] or [1, out]
  MatrixView bias;           ///< [1, out]
  MatrixView addend;
  MutableMatrix output;
};

/// output = norm(input) * (scale_offset + scale) + shift.
struct Normalize {
  MatrixView input;
  bool centres = true;  ///< LayerNorm, or else RMS norm
  float epsilon = 0;
  MatrixView scale;  ///< [1, width]
  float scale_offset = 0;
  MatrixView shift;  ///< [1, width]
  MutableMatrix output;
  RoundedTokens rounded;  ///< of the output
};

/// output = [prefix, x * sigmoid(linear * x + cubic * x³) * gate], where x = input * scale + shift.
struct Activate {
  MatrixView prefix;
  MatrixView input;
  MatrixView scale, shift;  ///< [1, width], both or neither
  float linear = 1, cubic = 0;
  MatrixView gate;
  MutableMatrix output;
  RoundedTokens rounded;  ///< of the output
};

/// Each head's RMS norm if it has a weight, and then its adjacent pairs turned by the token's
/// angles.
struct TurnHeads {
  MatrixView input;   ///< [tokens, heads * head width]
  MatrixView weight;  ///< [1, head width]
  float epsilon = 0;
  MatrixView cosines;  ///< [tokens, head width], each twice
  MatrixView sines;    ///< the same, with the first of each pair negated
  MutableMatrix output;
};

/// output = state + gate * update.
struct AddGated {
  MatrixView state;
  MatrixView gate;  ///< [1, width]
  MatrixView update;
  MutableMatrix output;
};

using RowJob = std::variant<RoundTokens, FinishProduct, Normalize, Activate, TurnHeads, AddGated>;

/// The rows that a job divides into, each for one team of threads.
struct Extent {
  std::int64_t rows, columns;
};

constexpr Extent extent_of(const RoundTokens& job) { return {job.input.rows, job.input.columns}; }
constexpr Extent extent_of(const FinishProduct& job) {
  return {job.output.rows, job.output.columns};
}
constexpr Extent extent_of(const Normalize& job) { return {job.output.rows, job.output.columns}; }
constexpr Extent extent_of(const Activate& job) { return {job.output.rows, job.output.columns}; }
constexpr Extent extent_of(const AddGated& job) { return {job.state.rows, job.state.columns}; }
constexpr Extent extent_of(const TurnHeads& job) {
  return {job.input.rows * (job.input.columns / job.cosines.columns), job.cosines.columns};
}

}  // namespace flyweight::kernels
