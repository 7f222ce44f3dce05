#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string_view>

#include "flyweight/kernels/matrix.h"

namespace flyweight {

enum class Format : std::uint8_t { kF32, kF16, kBF16, kFp8E4M3, kFp8E5M2, kInt8, kF64 };

/// How many scales a quantized weight has.
enum class Scaling : std::uint8_t { kNone, kTensor, kRow };

struct FormatTraits {
  Format format;
  std::string_view name;
  c10::ScalarType code_type;
  std::optional<kernels::Encoding> encoding;  ///< nullopt where only ATen handles the format
  double largest_code;
  int precision_bits;  ///< significant bits of a typical weight
  Scaling default_scaling;
  std::string_view comfy_name;  ///< its `format` in ComfyUI's markers; empty for unscaled formats

  [[nodiscard]] bool quantized() const { return default_scaling != Scaling::kNone; }
};

const FormatTraits& traits(Format format);

/// The format whose codes have this type.
std::optional<Format> format_of(c10::ScalarType code_type);

/// Takes Flyweight's names and PyTorch's, in any case.
Format parse_format(std::string_view text);

Scaling parse_scaling(std::string_view text);
std::string_view scaling_name(Scaling scaling);

}  // namespace flyweight
