// Feature maps that are computed a band of rows at a time.
//
// A picture's maps can take gigabytes. Cutting it into tiles would change it, since group norms
// look at the whole. So a map that has no room is not stored: its bands are computed again whenever
// a later one needs them. Less memory costs time and nothing else.
#pragma once

#include <functional>

#include "flyweight/models/layers.h"

namespace flyweight {

struct FeatureMap {
  static constexpr std::int64_t kBandRows = 32;

  std::int64_t channels = 0, height = 0, width = 0;
  at::TensorOptions options;
  /// Rows `first` to `end`, as [1, channels, rows, width] with channels innermost. Read-only.
  std::function<at::Tensor(std::int64_t first, std::int64_t end)> rows;

  /// `values` is [1, channels, height, width].
  static FeatureMap of(const at::Tensor& values);

  [[nodiscard]] std::int64_t bytes() const;
  void for_each_band(
      const std::function<void(std::int64_t first, const at::Tensor& band)>& body) const;
};

/// Stores maps for as long as they are used, within a budget.
class MapStore {
 public:
  /// `tick` is called for each band that is computed.
  MapStore(std::int64_t budget_bytes, std::function<void()> tick);

  /// The same map, computed now if there is room for `copies` of its size, and else as it is.
  [[nodiscard]] FeatureMap keep(const FeatureMap& map, std::int64_t copies = 1) const;

  void tick() const { tick_(); }

 private:
  std::shared_ptr<std::int64_t> free_bytes_;
  std::function<void()> tick_;
};

// The layers must outlive the results.

FeatureMap convolved(const FeatureMap& input, const Convolution& convolution);

/// Twice as high and as wide, by repeating pixels.
FeatureMap upsampled(const FeatureMap& input);

/// `branch` is asked first.
FeatureMap summed(const FeatureMap& branch, const FeatureMap& shortcut);

/// The same map for two readers, of which the second asks for rows that the first just has.
FeatureMap shared_by_two(const FeatureMap& input);

/// A group norm's statistics and gains, as x * scale + shift: f32 [channels] each.
struct ChannelAffine {
  at::Tensor scale, shift;
};

/// Reads the whole map once.
ChannelAffine group_norm_of(const FeatureMap& input, std::int64_t groups, const Vector& weight,
                            const Vector& bias, const MapStore& store);

FeatureMap silu_after(const FeatureMap& input, const ChannelAffine& affine);

}  // namespace flyweight
