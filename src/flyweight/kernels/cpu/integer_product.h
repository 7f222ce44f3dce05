#pragma once

#include <optional>

#include "flyweight/kernels/cpu/product.h"
#include "flyweight/kernels/cpu/scratch.h"
#include "flyweight/kernels/cpu/thread_pool.h"

namespace flyweight::kernels {

/// Products in int16, which processors do two to three times as fast as f32.
///
/// Rows are cut into blocks, and each block of an input or weight row is scaled so that its L2
/// norm is below √2³¹. By Cauchy–Schwarz no int32 sum over a block can then overflow. The few
/// inputs that dwarf the rest of their block are taken out and multiplied in f32.
/// Both functions decline data that holds infinity or NaN.
struct IntegerProduct {
  static constexpr std::int64_t kBlockValues = 256;
  static constexpr std::int64_t kBlockWords = kBlockValues / 2;  ///< a word is two int16
  static constexpr int kMostOutliers = 32;                       ///< in one block of one token
  /// Decoding weights is about 2% of the work at this many tokens, so longer runs gain nothing.
  static constexpr std::int64_t kMostTokens = 1536;

  /// One block of one token.
  struct BlockHeader {
    float scale;
    std::int32_t self_product;  ///< what Winograd's trick adds to every sum of this row
    std::int32_t outlier_count;
  };

  struct Outlier {
    float value;
    std::int32_t column;  ///< within the block
  };

  struct Input {
    std::int64_t tokens;
    std::int32_t* words;   ///< [block][token][kBlockWords]
    BlockHeader* headers;  ///< [block][token]
    Outlier* outliers;     ///< [block][token][kMostOutliers]
    /// [block][kBlockValues / 64]: a bit for each column in which some token has an outlier
    std::uint64_t* outlier_columns;

    /// The tokens from this one on. `tokens` stays the distance from block to block.
    [[nodiscard]] Input from(std::int64_t token) const {
      return {tokens, words + token * kBlockWords, headers + token,
              outliers + token * kMostOutliers, outlier_columns};
    }
  };

  static std::optional<Input> prepare(const MatrixView& input, Scratch& scratch,
                                      const ThreadPool& pool);
  static bool multiply(const SumOfProducts<Input>& sum, const ThreadPool& pool);
};

}  // namespace flyweight::kernels
