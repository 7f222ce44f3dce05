// Decodes a few weight rows by one block into the int16 layout that tiles read.

#if defined(FLYWEIGHT_WEIGHT_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLYWEIGHT_WEIGHT_PANEL_INL_H
#undef FLYWEIGHT_WEIGHT_PANEL_INL_H
#else
#define FLYWEIGHT_WEIGHT_PANEL_INL_H
#endif

#include <algorithm>
#include <bit>

#include "flyweight/kernels/cpu/int16_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr int64_t kPanelRows = kPanelVectors * kLanes;

/// Transposed, so that a vector holds one word of kLanes weight rows. The words stay in the
/// first-level cache while every token passes.
struct alignas(64) WeightPanel {
  std::int32_t words[kBlockWords][kPanelRows];
  float scales[kPanelRows];
  std::int32_t self_products[kPanelRows];
};

/// A panel's weights in f32, for those columns in which inputs have outliers.
struct alignas(64) ExactColumns {
  float values[kBlockValues][kPanelRows];
  const std::uint64_t* wanted;  ///< a bit for each column
};

/// Fetches the codes of the panel that comes next, a few rows at a time.
class PanelPrefetcher {
 public:
  PanelPrefetcher() = default;
  PanelPrefetcher(const MatrixView& weight, int64_t first_row, int64_t block)
      : weight_(&weight),
        row_(first_row),
        end_row_(std::min(first_row + kPanelRows, weight.rows)),
        first_byte_(bytes_for(weight.encoding, block * kBlockValues)),
        end_byte_(
            bytes_for(weight.encoding, std::min((block + 1) * kBlockValues, weight.columns))) {}

  HWY_INLINE void advance(int64_t rows) {
    for (const int64_t end = std::min(row_ + rows, end_row_); row_ < end; ++row_) {
      const std::byte* data = weight_->row(row_);
      for (int64_t byte = first_byte_; byte < end_byte_ + 63; byte += 64) {
        __builtin_prefetch(data + byte, 0, 2);
      }
    }
  }

 private:
  const MatrixView* weight_ = nullptr;
  int64_t row_ = 0, end_row_ = 0;
  int64_t first_byte_ = 0, end_byte_ = 0;
};

/// Moves element (i, j) of a square of vectors to (j, i).
HWY_INLINE void transpose(Ints (&square)[kLanes]) {
  HWY_UNROLL(4)
  for (int64_t pass = 1; pass < kLanes; pass *= 2) {
    Ints next[kLanes];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(I32(), square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(I32(), square[2 * i + 1], square[2 * i]);
    }
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

/// Lane i of the result combines all the lanes of `rows[i]`.
HWY_INLINE Magnitudes reduce_each(Magnitudes (&rows)[kLanes]) {
  HWY_UNROLL(4)
  for (int64_t count = kLanes / 2; count > 0; count /= 2) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < count; ++i) {
      const Magnitudes& a = rows[2 * i];
      const Magnitudes& b = rows[2 * i + 1];
      rows[i] = {
          hn::Max(hn::ConcatEven(F32(), b.peak, a.peak), hn::ConcatOdd(F32(), b.peak, a.peak)),
          hn::Add(hn::ConcatEven(F32(), b.energy, a.energy),
                  hn::ConcatOdd(F32(), b.energy, a.energy))};
    }
  }
  return rows[0];
}

/// `words_at(r, offset)` gives the words of one chunk of the vector's row r.
template <class WordsAt>
HWY_INLINE void fill_panel_vector(int64_t count, int64_t lane, const WordsAt& words_at,
                                  WeightPanel& panel, PanelPrefetcher& next) {
  Ints self_products[2] = {splat(0), splat(0)};
  for (int64_t offset = 0; offset < count; offset += kChunkValues) {
    next.advance(1);
    Ints square[kLanes];
    HWY_UNROLL(16)
    for (int64_t r = 0; r < kLanes; ++r) square[r] = words_at(r, offset);
    transpose(square);
    HWY_UNROLL(16)
    for (int64_t w = 0; w < kLanes; ++w) {
      hn::Store(square[w], I32(), panel.words[offset / 2 + w] + lane);
    }
    HWY_UNROLL(8)
    for (int64_t w = 0; w < kLanes / 2; ++w) {
      self_products[w % 2] =
          add_pair_products(self_products[w % 2], square[2 * w], square[2 * w + 1]);
    }
  }
  hn::Store(hn::Add(self_products[0], self_products[1]), I32(), panel.self_products + lane);
}

template <class ValueAt>
HWY_INLINE void fill_exact_columns(int64_t lane, const ValueAt& value_at, ExactColumns* exact) {
  for (int64_t word = 0; exact != nullptr && word < kColumnMaskWords; ++word) {
    for (std::uint64_t bits = exact->wanted[word]; bits != 0; bits &= bits - 1) {
      const int64_t column = word * 64 + std::countr_zero(bits);
      for (int64_t r = 0; r < kLanes; ++r) exact->values[column][lane + r] = value_at(r, column);
    }
  }
}

/// INT8 codes are words as they are: a block's norm is at most 2048. For blocks of whole chunks.
inline HWY_NOINLINE void widen_panel_vector(const MatrixView& weight, int64_t first_row,
                                            int64_t block, int64_t lane, WeightPanel& panel,
                                            ExactColumns* exact, PanelPrefetcher& next) {
  const int64_t first = block * kBlockValues;
  const std::byte* codes[kLanes];
  for (int64_t r = 0; r < kLanes; ++r) {
    const int64_t row = std::min(first_row + r, weight.rows - 1);
    codes[r] = weight.row(row) + first;
    panel.scales[lane + r] = weight.scale(row);
  }
  const auto words_at = [&](int64_t r, int64_t offset) __attribute__((always_inline)) {
    const Ints low = hn::PromoteTo(I32(), load_as<std::int8_t>(codes[r] + offset, F32()));
    const Ints high = hn::PromoteTo(I32(), load_as<std::int8_t>(codes[r] + offset + kLanes, F32()));
    return hn::OrAnd(hn::ShiftLeft<16>(high), low, splat(0xFFFF));
  };
  fill_panel_vector(std::min(kBlockValues, weight.columns - first), lane, words_at, panel, next);
  fill_exact_columns(
      lane,
      [&](int64_t r, int64_t column) {
        return static_cast<float>(static_cast<std::int8_t>(codes[r][column])) *
               panel.scales[lane + r];
      },
      exact);
}

/// Fills lanes `lane` to `lane + kLanes` of the panel from the weight rows that start at
/// `first_row`. Returns false if they cannot be rounded.
template <class Codec>
HWY_NOINLINE bool pack_panel_vector(const MatrixView& weight, int64_t first_row, int64_t block,
                                    int64_t lane, WeightPanel& panel, ExactColumns* exact,
                                    PanelPrefetcher& next) {
  const int64_t first = block * kBlockValues;
  const int64_t count = std::min(kBlockValues, weight.columns - first);
  HWY_ALIGN float values[kLanes][kBlockValues + kLanes];  // padded against cache-set conflicts
  HWY_ALIGN float gains[kLanes];
  Magnitudes magnitudes[kLanes];
  for (int64_t r = 0; r < kLanes; ++r) {
    const int64_t row = std::min(first_row + r, weight.rows - 1);  // past the end, repeat the last
    next.advance(r % 2);
    magnitudes[r] = decode_block<Codec>(weight, row, first, count, values[r]);
    gains[r] = gain_of<Codec>(weight, row);
  }
  const Floats steps = int16_step(reduce_each(magnitudes));
  if (!hn::AllFalse(I32(), is_nan(steps))) return false;
  hn::Store(hn::Mul(steps, hn::Load(F32(), gains)), F32(), panel.scales + lane);
  HWY_ALIGN float inverse_steps[kLanes];
  hn::Store(hn::Div(splat(1.0F), steps), F32(), inverse_steps);

  const auto words_at = [&](int64_t r, int64_t offset) __attribute__((always_inline)) {
    return round_to_words(values[r] + offset, values[r] + offset + kLanes, splat(inverse_steps[r]));
  };
  fill_panel_vector(count, lane, words_at, panel, next);
  fill_exact_columns(
      lane, [&](int64_t r, int64_t column) { return values[r][column] * gains[r]; }, exact);
  return true;
}

/// How many of a panel's vectors are in use when this many rows are left.
HWY_INLINE int64_t panel_vectors(int64_t rows_left) {
  return ceil_div(std::min(kPanelRows, rows_left), kLanes);
}

/// Packs one block of the weight rows from `first_row` on. False if they cannot be rounded.
HWY_INLINE bool pack_panel(const MatrixView& weight, int64_t first_row, int64_t block,
                           WeightPanel& panel, ExactColumns* exact, PanelPrefetcher& next) {
  const int64_t lanes = panel_vectors(weight.rows - first_row) * kLanes;
  if (weight.encoding == Encoding::kInt8 && !weight.is_packed() &&
      weight.columns % kChunkValues == 0) {
    for (int64_t lane = 0; lane < lanes; lane += kLanes)
      widen_panel_vector(weight, first_row + lane, block, lane, panel, exact, next);
    return true;
  }
  bool usable = true;
  with_reader(weight, [&]<class Codec>(Codec) {
    for (int64_t lane = 0; usable && lane < lanes; lane += kLanes) {
      usable = pack_panel_vector<Codec>(weight, first_row + lane, block, lane, panel, exact, next);
    }
  });
  return usable;
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
