// Rounds inputs to int16 blocks and sets their outliers aside.

#include <algorithm>
#include <atomic>
#include <cmath>

#include "flyweight/kernels/cpu/integer_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/pack_input.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/int16_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

HWY_INLINE int64_t count_at_least(const float* values, int64_t count, float level) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    found += hn::CountTrue(F32(), hn::Ge(hn::Abs(hn::Load(F32(), values + i)), splat(level)));
  }
  return found;
}

/// The magnitude above which a value would cost the rest of its block too much precision: 64
/// times their root mean square, which keeps their rounding error near 1e-3 of their size.
/// At most kMostOutliers values exceed it.
HWY_INLINE float outlier_threshold(const float* values, int64_t count, float peak) {
  constexpr float kRatio = 64;
  const int64_t few = std::min<int64_t>(IntegerProduct::kMostOutliers, count / 2);
  float level = peak / 16;
  if (peak == 0 || count_at_least(values, count, level) > few) return peak;

  // Lower the level until more than a few values reach it, or all that are not zero.
  const int64_t enough = std::min(few + 1, count_at_least(values, count, peak * 0x1p-24F));
  while (count_at_least(values, count, level) < enough) level /= 4;

  Floats clipped_energy = splat(0.0F);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats ratio = hn::Mul(hn::Abs(hn::Load(F32(), values + i)), splat(1 / level));
    const Floats clipped = hn::Min(ratio, splat(1.0F));
    clipped_energy = hn::MulAdd(clipped, clipped, clipped_energy);
  }
  return kRatio * level * std::sqrt(sum_of(clipped_energy) / static_cast<float>(count));
}

/// Moves the values above `threshold` to `outliers`, and returns how many there were.
HWY_INLINE int take_outliers(float* values, int64_t count, float threshold, float gain,
                             IntegerProduct::Outlier* outliers, std::uint64_t* column_mask) {
  int taken = 0;
  for (int64_t first = 0; first < count; first += kLanes) {
    for (;;) {
      const auto large = hn::Gt(hn::Abs(hn::Load(F32(), values + first)), splat(threshold));
      if (hn::AllFalse(F32(), large)) break;
      const int64_t column = first + hn::FindFirstTrue(F32(), large);
      outliers[taken++] = {values[column] * gain, static_cast<std::int32_t>(column)};
      values[column] = 0;
      const std::atomic_ref word(column_mask[column / 64]);
      const std::uint64_t bit = std::uint64_t{1} << (column % 64);
      if ((word.load(std::memory_order_relaxed) & bit) == 0) word.fetch_or(bit);
    }
  }
  return taken;
}

template <class Codec>
bool pack_block(const MatrixView& input, int64_t token, int64_t block,
                const IntegerProduct::Input& packed) {
  const int64_t first = block * kBlockValues;
  const int64_t count = std::min(kBlockValues, input.columns - first);
  const int64_t slot = block * packed.tokens + token;
  const float gain = gain_of<Codec>(input, token);
  HWY_ALIGN float values[kBlockValues];
  const Magnitudes magnitudes = decode_block<Codec>(input, token, first, count, values);
  float step = step_of(magnitudes);
  if (std::isnan(step)) return false;

  int outlier_count = 0;
  const float peak = max_of(magnitudes.peak);
  if (const float threshold = outlier_threshold(values, count, peak); threshold < peak) {
    outlier_count = take_outliers(values, count, threshold, gain,
                                  packed.outliers + slot * IntegerProduct::kMostOutliers,
                                  packed.outlier_columns + block * kColumnMaskWords);
    step = step_of(decode_block<F32Codec>({reinterpret_cast<const std::byte*>(values)}, 0, 0,
                                          round_up(count, kChunkValues), values));
    if (std::isnan(step)) return false;
  }

  std::int32_t* words = packed.words + slot * kBlockWords;
  packed.headers[slot] = {step * gain, round_input_block(values, count, step, words),
                          outlier_count};
  return true;
}

bool pack_token(const MatrixView& input, int64_t token, const IntegerProduct::Input& packed) {
  bool usable = true;
  with_reader(input, [&]<class Codec>(Codec) {
    for (int64_t block = 0; usable && block * kBlockValues < input.columns; ++block) {
      usable = pack_block<Codec>(input, token, block, packed);
    }
  });
  return usable;
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(pack_token);

std::optional<IntegerProduct::Input> IntegerProduct::prepare(const MatrixView& input,
                                                             Scratch& scratch,
                                                             const ThreadPool& pool) {
  const std::int64_t blocks = ceil_div(input.columns, kBlockValues);
  const std::int64_t slots = blocks * input.rows;
  const std::int64_t mask_words = blocks * (kBlockValues / 64);
  const Input packed{input.rows, scratch.take<std::int32_t>(slots * kBlockWords),
                     scratch.take<BlockHeader>(slots), scratch.take<Outlier>(slots * kMostOutliers),
                     scratch.take<std::uint64_t>(mask_words)};
  std::fill_n(packed.outlier_columns, mask_words, 0);
  std::atomic<bool> usable = true;
  pool.for_each_row(input.rows, input.columns, [&](std::int64_t token, int) {
    if (!HWY_DYNAMIC_DISPATCH(pack_token)(input, token, packed)) usable = false;
  });
  return usable ? std::optional(packed) : std::nullopt;
}

}  // namespace flyweight::kernels
#endif
