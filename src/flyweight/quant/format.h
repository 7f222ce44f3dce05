#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <optional>
#include <span>
#include <string_view>

#include "flyweight/kernels/matrix.h"

namespace flyweight {

enum class Format : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kFp8E4M3,
  kFp8E5M2,
  kInt8,
  kF64,
  kInt8Convrot,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
};

/// How many scales a quantized weight has.
enum class Scaling : std::uint8_t { kNone, kTensor, kRow, kTile };

struct FormatTraits {
  Format format;
  std::string_view name;
  c10::ScalarType code_type;
  std::optional<kernels::Encoding> encoding;  ///< nullopt where only ATen handles the format
  double largest_code;
  int precision_bits;  ///< significant bits of a typical weight
  Scaling default_scaling;
  std::string_view marker_name;  ///< its `format` in a file's markers; empty for wide formats
  std::optional<std::uint32_t> gguf_type = std::nullopt;

  /// Such a format is read and never written.
  [[nodiscard]] bool has_blocks() const { return encoding && kernels::has_blocks(*encoding); }
  [[nodiscard]] bool is_int8() const { return code_type == c10::kChar; }
  [[nodiscard]] bool quantized() const { return !marker_name.empty(); }
};

std::span<const FormatTraits> all_formats();
const FormatTraits& traits(Format format);

/// The format of a tensor of this type.
std::optional<Format> format_of(c10::ScalarType code_type);

/// A format that can be written. Takes Flyweight's names and PyTorch's, in any case.
std::optional<Format> format_named(std::string_view text);

/// The same, but it throws for an unknown name.
Format parse_format(std::string_view text);

/// Whether rows of this shape are whole groups of a power of four.
bool can_rotate(c10::IntArrayRef shape, std::int64_t rotation);

/// The group that convrot takes for this shape: 1 if it is no matrix, and 256 at most.
std::int32_t widest_rotation(c10::IntArrayRef shape);

Scaling parse_scaling(std::string_view text);
std::string_view scaling_name(Scaling scaling);

}  // namespace flyweight
