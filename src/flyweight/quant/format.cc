#include "flyweight/quant/format.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cfloat>
#include <string>

namespace flyweight {
namespace {

using c10::ScalarType;
using kernels::Encoding;

// In the order of Format.
constexpr std::array<FormatTraits, 7> kFormats{{
    {Format::kF32, "f32", ScalarType::Float, Encoding::kF32, FLT_MAX, 24, Scaling::kNone, ""},
    {Format::kF16, "f16", ScalarType::Half, Encoding::kF16, 65504, 11, Scaling::kNone, ""},
    {Format::kBF16, "bf16", ScalarType::BFloat16, Encoding::kBF16, 0x1.FEp127, 8, Scaling::kNone,
     ""},
    {Format::kFp8E4M3, "fp8_e4m3", ScalarType::Float8_e4m3fn, Encoding::kE4M3, 448, 4,
     Scaling::kTensor, "float8_e4m3fn"},
    {Format::kFp8E5M2, "fp8_e5m2", ScalarType::Float8_e5m2, Encoding::kE5M2, 57344, 3,
     Scaling::kTensor, "float8_e5m2"},
    {Format::kInt8, "int8", ScalarType::Char, Encoding::kInt8, 127, 6, Scaling::kRow,
     "int8_tensorwise"},
    {Format::kF64, "f64", ScalarType::Double, std::nullopt, DBL_MAX, 53, Scaling::kNone, ""},
}};

constexpr std::array<std::pair<std::string_view, Format>, 17> kSpellings{{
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
}};

// In the order of Scaling.
constexpr std::array<std::string_view, 3> kScalingNames{"none", "tensor", "row"};

}  // namespace

const FormatTraits& traits(Format format) { return kFormats.at(static_cast<std::size_t>(format)); }

std::optional<Format> format_of(c10::ScalarType code_type) {
  const auto* row = std::ranges::find(kFormats, code_type, &FormatTraits::code_type);
  return row == kFormats.end() ? std::nullopt : std::optional(row->format);
}

Format parse_format(std::string_view text) {
  std::string name;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0) name += c == '-' ? '_' : static_cast<char>(std::tolower(c));
  }
  for (const auto& [spelling, format] : kSpellings) {
    if (name == spelling || name == "torch." + std::string(spelling)) return format;
  }
  C10_THROW_ERROR(ValueError, c10::str("Unknown weight format '", text,
                                       "'. Use f32, f16, bf16, fp8_e4m3, fp8_e5m2 or int8."));
}

Scaling parse_scaling(std::string_view text) {
  const auto* name = std::ranges::find(kScalingNames, text);
  TORCH_CHECK_VALUE(name != kScalingNames.end(), "Unknown scaling '", text,
                    "'. Use tensor, row or none.");
  return static_cast<Scaling>(name - kScalingNames.begin());
}

std::string_view scaling_name(Scaling scaling) {
  return kScalingNames.at(static_cast<std::size_t>(scaling));
}

}  // namespace flyweight
