#pragma once

#include "flyweight/adapters/live_weight.h"
#include "flyweight/quant/quantize.h"

namespace flyweight {

enum class Rounding : std::uint8_t { kNearest, kStochastic };

Rounding parse_rounding(std::string_view text);

/// What rounding did to the summed delta D, when it gave Q in place of W + D. Adds up over layers.
struct MergeQuality {
  double delta_energy = 0;  ///< |D|²
  double overlap = 0;       ///< (Q − W) · D
  double error_energy = 0;  ///< |Q − (W + D)|²

  /// The share of the delta that survived.
  [[nodiscard]] double kept() const;
  /// The rounding error, as a multiple of the delta.
  [[nodiscard]] double noise() const;

  [[nodiscard]] std::string text() const;

  MergeQuality& operator+=(const MergeQuality& other);
};

struct MergeOptions {
  std::optional<Quantization> storage;  ///< the base's own if not given
  /// If not given: stochastic into a grid no finer than the base's, where rounding to nearest
  /// would lose a small delta, and nearest otherwise.
  std::optional<Rounding> rounding;
};

struct MergedWeight {
  Weight weight;
  MergeQuality quality;
};

/// Sums a recipe in f32 and rounds it once. The base's scales stay unless a value would clip.
/// The random bits depend only on `name` and the element's position.
MergedWeight merge(const Recipe& recipe, const std::string& name, const MergeOptions& options = {});

/// Merges, one at a time, each weight whose merged form is missing or out of date. A weight gives
/// right results throughout: until it is merged, its edits are live.
MergeQuality merge_all(const LiveWeights& weights, std::optional<Rounding> rounding,
                       const Progress& progress = {});

}  // namespace flyweight
