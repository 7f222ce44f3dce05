#include "flyweight/quant/format.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cfloat>
#include <string>

namespace flyweight {
namespace {

using c10::ScalarType;
using kernels::Encoding;

constexpr FormatTraits blocks(Format format, std::string_view name, Encoding encoding, int bits,
                              std::uint32_t gguf_type) {
  return {format, name, ScalarType::Byte, encoding, 0, bits, Scaling::kNone, name, gguf_type};
}

// In the order of Format.
constexpr std::array<FormatTraits, 18> kFormats{{
    {Format::kF32, "f32", ScalarType::Float, Encoding::kF32, FLT_MAX, 24, Scaling::kNone, "", 0},
    {Format::kF16, "f16", ScalarType::Half, Encoding::kF16, 65504, 11, Scaling::kNone, "", 1},
    {Format::kBF16, "bf16", ScalarType::BFloat16, Encoding::kBF16, 0x1.FEp127, 8, Scaling::kNone,
     "", 30},
    {Format::kFp8E4M3, "fp8_e4m3", ScalarType::Float8_e4m3fn, Encoding::kE4M3, 448, 4,
     Scaling::kTensor, "float8_e4m3fn"},
    {Format::kFp8E5M2, "fp8_e5m2", ScalarType::Float8_e5m2, Encoding::kE5M2, 57344, 3,
     Scaling::kTensor, "float8_e5m2"},
    {Format::kInt8, "int8", ScalarType::Char, Encoding::kInt8, 127, 6, Scaling::kRow,
     "int8_tensorwise"},
    {Format::kF64, "f64", ScalarType::Double, std::nullopt, DBL_MAX, 53, Scaling::kNone, "", 28},
    {Format::kInt8Convrot, "int8_convrot", ScalarType::Char, Encoding::kInt8, 127, 6, Scaling::kRow,
     "int8_tensorwise"},
    blocks(Format::kQ8_0, "q8_0", Encoding::kQ8_0, 7, 8),
    blocks(Format::kQ4_0, "q4_0", Encoding::kQ4_0, 3, 2),
    blocks(Format::kQ4_1, "q4_1", Encoding::kQ4_1, 3, 3),
    blocks(Format::kQ5_0, "q5_0", Encoding::kQ5_0, 4, 6),
    blocks(Format::kQ5_1, "q5_1", Encoding::kQ5_1, 4, 7),
    blocks(Format::kQ2_K, "q2_k", Encoding::kQ2_K, 1, 10),
    blocks(Format::kQ3_K, "q3_k", Encoding::kQ3_K, 2, 11),
    blocks(Format::kQ4_K, "q4_k", Encoding::kQ4_K, 3, 12),
    blocks(Format::kQ5_K, "q5_k", Encoding::kQ5_K, 4, 13),
    blocks(Format::kQ6_K, "q6_k", Encoding::kQ6_K, 5, 14),
}};

constexpr std::array<std::pair<std::string_view, Format>, 18> kSpellings{{
    {"f32", Format::kF32},
    {"fp32", Format::kF32},
    {"float32", Format::kF32},
    {"f16", Format::kF16},
    {"fp16", Format::kF16},
    {"float16", Format::kF16},
    {"bf16", Format::kBF16},
    {"bfloat16", Format::kBF16},
    {"fp8", Format::kFp8E4M3},
    {"e4m3", Format::kFp8E4M3},
    {"fp8_e4m3", Format::kFp8E4M3},
    {"fp8_e4m3fn", Format::kFp8E4M3},
    {"float8_e4m3fn", Format::kFp8E4M3},
    {"e5m2", Format::kFp8E5M2},
    {"fp8_e5m2", Format::kFp8E5M2},
    {"float8_e5m2", Format::kFp8E5M2},
    {"int8", Format::kInt8},
    {"int8_convrot", Format::kInt8Convrot},
}};

// In the order of Scaling.
constexpr std::array<std::string_view, 4> kScalingNames{"none", "tensor", "row", "tile"};

}  // namespace

std::span<const FormatTraits> all_formats() { return kFormats; }

const FormatTraits& traits(Format format) { return kFormats.at(static_cast<std::size_t>(format)); }

std::optional<Format> format_of(c10::ScalarType code_type) {
  const auto* row = std::ranges::find(kFormats, code_type, &FormatTraits::code_type);
  return row == kFormats.end() || row->has_blocks() ? std::nullopt : std::optional(row->format);
}

std::optional<Format> format_named(std::string_view text) {
  std::string name;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0) name += c == '-' ? '_' : static_cast<char>(std::tolower(c));
  }
  for (const auto& [spelling, format] : kSpellings) {
    if (name == spelling || name == "torch." + std::string(spelling)) return format;
  }
  return std::nullopt;
}

Format parse_format(std::string_view text) {
  if (const std::optional<Format> format = format_named(text)) return *format;
  C10_THROW_ERROR(ValueError,
                  c10::str("Unknown weight format '", text,
                           "'. Use f32, f16, bf16, fp8_e4m3, fp8_e5m2, int8 or int8_convrot."));
}

bool can_rotate(c10::IntArrayRef shape, std::int64_t rotation) {
  const auto bits = static_cast<std::uint64_t>(rotation);
  return rotation == 1 || (rotation > 1 && shape.size() == 2 && std::has_single_bit(bits) &&
                           std::countr_zero(bits) % 2 == 0 && shape[1] % rotation == 0);
}

std::int32_t widest_rotation(c10::IntArrayRef shape) {
  auto rotation = static_cast<std::int32_t>(kernels::kMostRotation);
  while (!can_rotate(shape, rotation)) rotation /= 4;
  return rotation;
}

Scaling parse_scaling(std::string_view text) {
  const auto* name = std::ranges::find(kScalingNames, text);
  TORCH_CHECK_VALUE(name != kScalingNames.end() && *name != "tile", "Unknown scaling '", text,
                    "'. Use tensor, row or none.");
  return static_cast<Scaling>(name - kScalingNames.begin());
}

std::string_view scaling_name(Scaling scaling) {
  return kScalingNames.at(static_cast<std::size_t>(scaling));
}

}  // namespace flyweight
