#pragma once

#include <optional>

#include "flyweight/quant/weight.h"

namespace flyweight {

/// A format and how to scale it.
struct Quantization {
  /// Without `scaling`, FP8 gets one scale, which ComfyUI reads, and INT8 one a row.
  explicit Quantization(Format format, std::optional<Scaling> scaling = std::nullopt);

  bool operator==(const Quantization&) const = default;

  Format format;
  Scaling scaling;
};

/// How a weight is stored when its values change: as it is, if Flyweight can write that. Blocks
/// become INT8, tiles become rows, and a scale on a wide format is folded into the values.
Quantization writable_storage(const Weight& weight);

/// `source` rounded to nearest, or `source` itself if it is stored that way already. Values past
/// the format's range, infinity included, saturate. NaN stays NaN; in INT8 it takes the scale.
Weight quantize(const Weight& source, Quantization target);

/// The scales that map the largest finite magnitude of `source` to the largest code.
at::Tensor choose_scales(const Weight& source, Quantization target);

/// The largest finite magnitude that the codes of `format` would stand for, as a tensor [1].
at::Tensor finite_peak(const Weight& source, Format format);

/// The scales that map these magnitudes to the largest code; 1 for zero.
at::Tensor scales_for_peaks(const at::Tensor& peaks, Format format);

/// `source` rounded to nearest on the grid of `format` times `scales`.
Weight encode(const Weight& source, Format format, const at::Tensor& scales);

/// `values` in the format of `like`: with its scales if that loses nothing, else with new ones.
Weight store_like(const Weight& values, const Weight& like);

/// Sums of squares, which add up over runs of rows.
struct RoundingError {
  double source_energy = 0;
  double error_energy = 0;

  /// Relative L2.
  [[nodiscard]] double relative() const;
  RoundingError& operator+=(const RoundingError& other);
};

/// Both are on the CPU.
RoundingError rounding_error(const Weight& source, const Weight& rounded);

/// Whether no value is NaN or infinite.
bool is_finite(const Weight& weight);

/// The same steps in ATen calls: the path for every device but the CPU.
at::Tensor choose_scales_with_aten(const Weight& source, Quantization target);
Weight encode_with_aten(const Weight& source, Format format, const at::Tensor& scales);

}  // namespace flyweight
