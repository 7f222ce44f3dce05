// Keys and values are packed once as weight panels. Each run of queries then passes over them a
// block at a time with a running softmax, so the matrix of logits never exists.

#include "flyweight/kernels/cpu/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numbers>

#include "flyweight/kernels/cpu/instruction_set.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int64_t kBlockKeys = 192;  // whole panels and whole chunks on every instruction set
constexpr int64_t kKeyPanels = kBlockKeys / kPanelRows;
constexpr int64_t kMostValuePanels = ceil_div(kMostHeadWidth, kPanelRows);
constexpr int64_t kRunQueries = 70;

/// 2 to the power of `exponents`, which are at most zero, to a relative 4e-6.
HWY_INLINE Floats power_of_two(Floats exponents) {
  const Floats anchor = splat(0x1.8p23F);
  const Floats clamped = hn::Max(exponents, splat(-60.0F));
  const Floats shifted = hn::Add(clamped, anchor);
  const Floats x = hn::Sub(clamped, hn::Sub(shifted, anchor));  // within ±0.5
  Floats power = hn::MulAdd(splat(0.0096663683F), x, splat(0.0559219758F));
  power = hn::MulAdd(power, x, splat(0.2402234904F));
  power = hn::MulAdd(power, x, splat(0.6931210452F));
  power = hn::MulAdd(power, x, splat(1.0F));
  return floats_of(hn::Add(bits_of(power), hn::ShiftLeft<23>(bits_of(shifted))));
}

/// Sums over the channels of a block of values.
struct ValueSums {
  float energy = 0;
  float squared_steps = 0;
};

/// Packs kLanes channels of one block of values, which are already one key to a row.
HWY_INLINE bool pack_value_vector(const float (*values)[kMostHeadWidth + kLanes], int64_t keys,
                                  int64_t channel, WeightPanel& panel, ValueSums& sums) {
  Magnitudes magnitudes{splat(0.0F), splat(0.0F)};
  for (int64_t key = 0; key < keys; ++key) {
    const Floats row = hn::Load(F32(), values[key] + channel);
    magnitudes = {hn::Max(magnitudes.peak, hn::Abs(row)), hn::MulAdd(row, row, magnitudes.energy)};
  }
  const Floats steps = int16_step(magnitudes);
  if (!hn::AllFalse(I32(), is_nan(steps))) return false;
  sums.energy += sum_of(magnitudes.energy);
  sums.squared_steps +=
      sum_of(hn::IfThenZeroElse(hn::Eq(magnitudes.peak, splat(0.0F)), hn::Mul(steps, steps)));
  const Floats inverse_steps = hn::Div(splat(1.0F), steps);
  const int64_t lane = channel % kPanelRows;
  Ints self_products = splat(0);
  Ints previous = splat(0);
  for (int64_t word = 0; word < words_for(keys); ++word) {
    const int64_t key = word / kLanes * kChunkValues + word % kLanes;
    const Ints pairs =
        round_to_words(values[key] + channel, values[key + kLanes] + channel, inverse_steps);
    hn::Store(pairs, I32(), panel.words[word] + lane);
    if (word % 2 == 1) self_products = add_pair_products(self_products, previous, pairs);
    previous = pairs;
  }
  hn::Store(steps, F32(), panel.scales + lane);
  hn::Store(self_products, I32(), panel.self_products + lane);
  return true;
}

/// The largest step and norm among some rows, which bound what rounding does to their products.
struct Coarseness {
  float step = 0;
  float norm = 0;

  void include(float row_step, float row_norm) {
    step = std::max(step, row_step);
    norm = std::max(norm, row_norm);
  }

  /// Each side's rounding is step/√12 a value, and meets the other side's norm.
  [[nodiscard]] float error_with(const Coarseness& other) const {
    return std::hypot(step * other.norm, norm * other.step) / std::sqrt(12.0F);
  }
};

HWY_INLINE void include_panel(const WeightPanel& panel, int64_t vectors, int64_t words,
                              Coarseness& coarseness) {
  for (int64_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
    Ints energy = splat(0);
    for (int64_t word = 0; word < words; ++word) {
      const Ints pairs = hn::Load(I32(), panel.words[word] + lane);
      energy = add_pair_products(energy, pairs, pairs);
    }
    const Floats norms = hn::Sqrt(hn::ConvertTo(F32(), energy));
    const Floats steps =
        hn::IfThenZeroElse(hn::Eq(norms, splat(0.0F)), hn::Load(F32(), panel.scales + lane));
    coarseness.include(max_of(steps), max_of(hn::Mul(steps, norms)));
  }
}

/// One block of one head: kKeyPanels panels of keys, then the panels of its values.
struct KeyBlock {
  WeightPanel* panels;
  int64_t keys;
  Coarseness coarseness;
  ValueSums value_sums;
};

using ValueRows = float[kBlockKeys][kMostHeadWidth + kLanes];

bool pack_key_block(const AttentionHead& head, int64_t first_key, ValueRows& values,
                    KeyBlock& block) {
  const MatrixView keys = head.key.slice(first_key, block.keys);
  for (int64_t key = 0; key < block.keys; key += kPanelRows) {
    WeightPanel& panel = block.panels[key / kPanelRows];
    PanelPrefetcher idle;
    if (!pack_panel(keys, key, 0, panel, nullptr, idle)) return false;
    include_panel(panel, panel_vectors(block.keys - key), words_for(keys.columns),
                  block.coarseness);
  }
  const int64_t width = head.value.columns;
  with_codec(head.value.encoding, [&]<class Codec>(Codec) {
    for (int64_t key = 0; key < block.keys; ++key) {
      decode_block<Codec>(head.value, first_key + key, 0, width, values[key]);
    }
  });
  for (int64_t key = block.keys; key < 2 * words_for(block.keys); ++key) {
    std::fill_n(values[key], round_up(width, kLanes), 0.0F);
  }
  for (int64_t channel = 0; channel < width; channel += kLanes) {
    WeightPanel& panel = block.panels[kKeyPanels + channel / kPanelRows];
    if (!pack_value_vector(values, block.keys, channel, panel, block.value_sums)) return false;
  }
  return true;
}

/// Attention for up to kRunQueries queries of one head. Logits are in units of ln 2.
class alignas(64) QueryRun {
 public:
  /// Nullopt if a query cannot be rounded.
  std::optional<Coarseness> start(const MatrixView& queries, float scale, int64_t value_width) {
    queries_ = queries.rows;
    width_ = queries.columns;
    value_width_ = value_width;
    winograd_ = current_instruction_set().winograd;
    Coarseness coarseness;
    for (int64_t q = 0; q < queries_; ++q) {
      HWY_ALIGN float values[kBlockValues];
      Magnitudes magnitudes;
      with_codec(queries.encoding, [&]<class Codec>(Codec) {
        magnitudes = decode_block<Codec>(queries, q, 0, width_, values);
      });
      const float step = step_of(magnitudes);
      if (std::isnan(step)) return std::nullopt;
      if (const float norm = std::sqrt(sum_of(magnitudes.energy)); norm > 0)
        coarseness.include(step, norm);
      query_headers_[q] = {step * scale * std::numbers::log2e_v<float>,
                           round_input_block(values, width_, step, query_words_[q]), 0};
      peak_logits_[q] = -INFINITY;
      totals_[q] = 0;
      variances_[q] = 0;
      for (auto& panel : logits_) std::fill_n(panel[q], kPanelRows, 0.0F);
      for (int64_t p = 0; p * kPanelRows < value_width_; ++p)
        std::fill_n(outputs_[p][q], kPanelRows, 0.0F);
    }
    return coarseness;
  }

  void attend(const KeyBlock& block) {
    multiply(query_words_, query_headers_, width_, block.panels, block.keys, logits_);
    for (int64_t q = 0; q < queries_; ++q) weigh(q, block);
    multiply(weight_words_, weight_headers_, block.keys, block.panels + kKeyPanels, value_width_,
             outputs_);
  }

  /// Returns the relative error to expect from the rounding of weights and values.
  [[nodiscard]] float finish(const MutableMatrix& output) const {
    float variance = 0;
    Floats energy = splat(0.0F);
    with_codec(output.encoding, [&]<class Codec>(Codec) {
      for (int64_t q = 0; q < queries_; ++q) {
        variance += variances_[q] / (totals_[q] * totals_[q]);
        for (int64_t channel = 0; channel < value_width_; channel += kLanes) {
          const Floats sums =
              hn::Load(F32(), outputs_[channel / kPanelRows][q] + channel % kPanelRows);
          const Floats result = hn::Mul(sums, splat(1 / totals_[q]));
          energy = hn::MulAdd(result, result, energy);
          store_within<Codec>(result, output.row(q), channel, value_width_);
        }
      }
    });
    return variance == 0 ? 0 : std::sqrt(variance / sum_of(energy));
  }

 private:
  using Words = std::int32_t[kRunQueries][kBlockWords];
  using Headers = IntegerProduct::BlockHeader[kRunQueries];

  void multiply(const Words& words, const Headers& headers, int64_t depth,
                const WeightPanel* panels, int64_t rows, PanelSums (*sums)[kRunQueries]) const {
    for (int64_t p = 0; p * kPanelRows < rows; ++p) {
      const int64_t vectors = panel_vectors(rows - p * kPanelRows);
      for_each_tile(queries_, [&](int64_t q, int64_t count) {
        tile_function(count, vectors, winograd_)(words[q], headers + q, panels[p], words_for(depth),
                                                 sums[p] + q);
      });
    }
  }

  HWY_INLINE float* logit(int64_t q, int64_t key) {
    return logits_[key / kPanelRows][q] + key % kPanelRows;
  }

  /// Turns one query's logits for this block into rounded weights, and clears them.
  HWY_INLINE void weigh(int64_t q, const KeyBlock& block) {
    for (int64_t key = block.keys; key < kBlockKeys; ++key) *logit(q, key) = -INFINITY;
    Floats peaks = splat(-INFINITY);
    HWY_UNROLL(12)
    for (int64_t key = 0; key < kBlockKeys; key += kLanes)
      peaks = hn::Max(peaks, hn::Load(F32(), logit(q, key)));
    const Floats peak = hn::MaxOfLanes(F32(), peaks);

    // Relative to the block's own peak, so that a faint block is rounded as finely as any.
    HWY_ALIGN float weights[kBlockKeys];
    Floats energy = splat(0.0F);
    HWY_UNROLL(12)
    for (int64_t key = 0; key < kBlockKeys; key += kLanes) {
      const Floats weight = power_of_two(hn::Sub(hn::Load(F32(), logit(q, key)), peak));
      hn::Store(weight, F32(), weights + key);
      hn::Store(splat(0.0F), F32(), logit(q, key));
      energy = hn::MulAdd(weight, weight, energy);
    }
    const float step = step_of({splat(1.0F), energy});
    const std::int32_t self_product =
        round_input_block(weights, kBlockKeys, step, weight_words_[q]);

    const float excess = hn::GetLane(peak) - peak_logits_[q];
    const float fade = hn::GetLane(power_of_two(splat(-std::abs(excess))));
    if (excess > 0) fade_earlier_blocks(q, fade);
    peak_logits_[q] = std::max(peak_logits_[q], hn::GetLane(peak));
    weight_headers_[q] = {excess > 0 ? step : step * fade, self_product, 0};
    const float gain = weight_headers_[q].scale / step;
    variances_[q] +=
        gain * gain / 12 *
        (step * step * block.value_sums.energy + sum_of(energy) * block.value_sums.squared_steps);
    // The rounded weights are summed, so that they add up to exactly one in the end.
    Ints total = splat(0);
    for (int64_t word = 0; word < kBlockKeys / 2; word += kLanes) {
      total = add_pair_products(total, hn::Load(I32(), weight_words_[q] + word), splat(0x10001));
    }
    totals_[q] += weight_headers_[q].scale * sum_of(hn::ConvertTo(F32(), total));
  }

  HWY_INLINE void fade_earlier_blocks(int64_t q, float fade) {
    totals_[q] *= fade;
    variances_[q] *= fade * fade;
    for (int64_t channel = 0; channel < value_width_; channel += kLanes) {
      float* sums = outputs_[channel / kPanelRows][q] + channel % kPanelRows;
      hn::Store(hn::Mul(hn::Load(F32(), sums), splat(fade)), F32(), sums);
    }
  }

  Words query_words_;
  Words weight_words_;
  PanelSums logits_[kKeyPanels][kRunQueries];
  PanelSums outputs_[kMostValuePanels][kRunQueries];
  Headers query_headers_;
  Headers weight_headers_;
  float peak_logits_[kRunQueries];
  float totals_[kRunQueries];
  float variances_[kRunQueries];  ///< of the rounding error in a query's outputs, summed
  int64_t queries_, width_, value_width_;
  bool winograd_;
};

bool attend_heads(std::span<const AttentionHead> heads, float scale, float tolerance,
                  const ThreadPool& pool) {
  const AttentionHead& sizes = heads.front();
  const int64_t blocks = ceil_div(sizes.key.rows, kBlockKeys);
  const int64_t block_panels = kKeyPanels + ceil_div(sizes.value.columns, kPanelRows);
  Scratch scratch;
  auto* key_blocks = scratch.take<KeyBlock>(std::ssize(heads) * blocks);
  auto* panels = scratch.take<WeightPanel>(std::ssize(heads) * blocks * block_panels);
  auto* value_rows = scratch.take<ValueRows>(pool.size);
  auto* runs = scratch.take<QueryRun>(pool.size);

  std::atomic<bool> usable = true;
  pool.for_each(std::ssize(heads) * blocks, [&](int64_t task, int worker) {
    const int64_t first = task % blocks * kBlockKeys;
    key_blocks[task] = {
        panels + task * block_panels, std::min(kBlockKeys, sizes.key.rows - first), {}, {}};
    if (!pack_key_block(heads[task / blocks], first, value_rows[worker], key_blocks[task]))
      usable = false;
  });

  const int64_t head_runs = ceil_div(sizes.query.rows, kRunQueries);
  pool.for_each(std::ssize(heads) * head_runs, [&](int64_t task, int worker) {
    if (!usable) return;
    const AttentionHead& head = heads[task / head_runs];
    const int64_t first = task % head_runs * kRunQueries;
    const int64_t count = std::min(kRunQueries, sizes.query.rows - first);
    QueryRun& run = runs[worker];
    const auto queries = run.start(head.query.slice(first, count), scale, sizes.value.columns);
    for (const KeyBlock& block : std::span(key_blocks + task / head_runs * blocks, blocks)) {
      if (!queries || !(std::abs(scale) * queries->error_with(block.coarseness) <= tolerance)) {
        usable = false;
        return;
      }
      run.attend(block);
    }
    if (!(run.finish(head.output.slice(first, count)) <= tolerance)) usable = false;
  });
  return usable;
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(attend_heads);

bool attention(std::span<const AttentionHead> heads, float scale, float tolerance,
               const ThreadPool& pool) {
  constexpr std::int64_t kKeysPerGroup = 1 << 13;  // a few megabytes of panels
  while (!heads.empty()) {
    const auto group =
        std::min<std::size_t>(heads.size(), ceil_div(kKeysPerGroup, heads.front().key.rows));
    if (!HWY_DYNAMIC_DISPATCH(attend_heads)(heads.first(group), scale, tolerance, pool))
      return false;
    heads = heads.subspan(group);
  }
  return true;
}

}  // namespace flyweight::kernels
#endif
