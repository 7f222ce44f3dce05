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

/// `source` rounded to nearest, or `source` itself if it is stored that way already. Values past
/// the format's range, infinity included, saturate. NaN stays NaN; in INT8 it takes the scale.
Weight quantize(const Weight& source, Quantization target);

/// The scales that map the largest finite magnitude of `source` to the largest code.
at::Tensor choose_scales(const Weight& source, Quantization target);

/// The scales that map these magnitudes to the largest code; 1 for zero.
at::Tensor scales_for_peaks(const at::Tensor& peaks, Format format);

/// `source` rounded to nearest on the grid of `format` times `scales`.
Weight encode(const Weight& source, Format format, const at::Tensor& scales);

/// `values` in the format of `like`: with its scales if that loses nothing, else with new ones.
Weight store_like(const Weight& values, const Weight& like);

/// Whether no value is NaN or infinite.
bool is_finite(const Weight& weight);

/// The same steps in ATen calls: the path for every device but the CPU.
at::Tensor choose_scales_with_aten(const Weight& source, Quantization target);
Weight encode_with_aten(const Weight& source, Format format, const at::Tensor& scales);

}  // namespace flyweight
