#include "flyweight/quant/quantize.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "flyweight/kernels/cpu/convert.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

std::vector<kernels::RowExtent> measure_rows(const Weight& weight) {
  std::vector<kernels::RowExtent> extents(row_count(weight.shape()));
  kernels::measure_rows(as_matrix(weight).view(), extents.data(), torch_threads());
  return extents;
}

bool cpu_reads(const Weight& weight) {
  return weight.device().is_cpu() && kernels_can_read(weight);
}

/// What the codes of `format` stand for.
Weight in_basis_of(Format format, const Weight& source) {
  return source.rotated(source.layout().as(format).rotation);
}

/// On the CPU these steps are what the kernels are tested against, so they use none.
at::Tensor decoded(const Weight& weight, at::ScalarType type) {
  return weight.device().is_cpu() ? decode_with_aten(weight, type) : weight.decode(type);
}

/// `peaks` and `has_nan` have a value for each row.
at::Tensor scales_from_peaks(at::Tensor peaks, at::Tensor has_nan, Quantization target) {
  if (target.scaling == Scaling::kTensor) {
    peaks = peaks.numel() == 0 ? peaks.new_zeros({}) : peaks.amax();
    has_nan = has_nan.any();
  }
  at::Tensor scales = scales_for_peaks(peaks, target.format);
  // INT8 has no code for NaN, and a damaged weight must not come out looking sound.
  if (traits(target.format).is_int8()) scales.masked_fill_(has_nan, NAN);
  return scales;
}

}  // namespace

Quantization::Quantization(Format format, std::optional<Scaling> scaling)
    : format(format), scaling(scaling.value_or(traits(format).default_scaling)) {
  TORCH_CHECK_VALUE(traits(format).quantized() || this->scaling == Scaling::kNone,
                    traits(format).name, " takes no scale. Only 8-bit formats do.");
  TORCH_CHECK_VALUE(!traits(format).is_int8() || this->scaling != Scaling::kNone,
                    "int8 needs a scale. Use row or tensor.");
}

Quantization writable_storage(const Weight& weight) {
  const FormatTraits& format = traits(weight.format());
  if (format.has_blocks()) return Quantization(Format::kInt8);
  if (!format.quantized()) return Quantization(format.format);
  return Quantization(format.format,
                      weight.scaling() == Scaling::kTile ? Scaling::kRow : weight.scaling());
}

Weight quantize(const Weight& source, Quantization target) {
  if (source.format() == target.format && source.scaling() == target.scaling) return source;
  return encode(source, target.format, choose_scales(source, target));
}

at::Tensor choose_scales(const Weight& source, Quantization target) {
  if (target.scaling == Scaling::kNone) return {};
  const Weight values = in_basis_of(target.format, source);
  if (!cpu_reads(values)) return choose_scales_with_aten(source, target);
  const std::vector<kernels::RowExtent> extents = measure_rows(values);
  const at::Tensor peaks = kernel_output({std::ssize(extents)}, at::kFloat);
  const at::Tensor has_nan = kernel_output(peaks.sizes(), at::kBool);
  std::ranges::transform(extents, peaks.data_ptr<float>(), &kernels::RowExtent::finite_peak);
  std::ranges::transform(extents, has_nan.data_ptr<bool>(), &kernels::RowExtent::has_nan);
  return scales_from_peaks(peaks, has_nan, target);
}

at::Tensor finite_peak(const Weight& source, Format format) {
  float peak = 0;
  for (const kernels::RowExtent& row : measure_rows(readable(in_basis_of(format, source)))) {
    peak = std::max(peak, row.finite_peak);
  }
  return kernel_output({1}, at::kFloat).fill_(peak);
}

double RoundingError::relative() const {
  return error_energy == 0 ? 0 : std::sqrt(error_energy / source_energy);
}

RoundingError& RoundingError::operator+=(const RoundingError& other) {
  source_energy += other.source_energy;
  error_energy += other.error_energy;
  return *this;
}

RoundingError rounding_error(const Weight& source, const Weight& rounded) {
  const Weight before = readable(source);
  const Weight after = readable(rounded);
  std::vector<kernels::RowDifference> rows(row_count(source.shape()));
  kernels::compare_rows(as_matrix(before).view(), as_matrix(after).view(), rows.data(),
                        torch_threads());
  RoundingError error;
  for (const kernels::RowDifference& row : rows) error += {row.energy, row.difference_energy};
  return error;
}

at::Tensor scales_for_peaks(const at::Tensor& peaks, Format format) {
  // By a tensor, because CUDA divides by a scalar through its reciprocal, which rounds otherwise.
  return peaks.div(peaks.new_full(peaks.sizes(), traits(format).largest_code))
      .clamp(FLT_MIN, FLT_MAX)
      .masked_fill_(peaks.eq(0), 1);
}

bool is_finite(const Weight& weight) {
  if (!cpu_reads(weight)) return weight.decode(at::kDouble).isfinite().all().item<bool>();
  return std::ranges::none_of(measure_rows(weight), [](const kernels::RowExtent& row) {
    return row.has_nan || row.has_infinity;
  });
}

Weight encode(const Weight& source, Format format, const at::Tensor& scales) {
  const Weight values = in_basis_of(format, source);
  if (!cpu_reads(values) || !traits(format).encoding) {
    return encode_with_aten(source, format, scales);
  }
  const Weight result(weight_storage(source.shape(), traits(format).code_type), scales);
  kernels::convert(as_matrix(values).view(), as_matrix(result), torch_threads(),
                   kernels::Overflow::kSaturate);
  return {result.codes(), result.scales(), source.layout().as(format)};
}

Weight store_like(const Weight& values, const Weight& like) {
  const Weight source = values.to(like.device());
  if (source.format() == like.format() && traits(like.format()).quantized()) {
    return source.with_codes(source.codes().clone());
  }
  const Quantization storage = writable_storage(like);
  if (!traits(storage.format).quantized()) return encode(source, storage.format, {});
  if (!like.device().is_meta() && storage.format == like.format() &&
      storage.scaling == like.scaling()) {
    // Values that were read from this weight come back as the same codes.
    Weight same_grid = encode(source, like.format(), like.scales());
    if (source.is_plain(source.codes().scalar_type()) &&
        same_grid.decode(source.codes().scalar_type()).equal(source.codes())) {
      return same_grid;
    }
  }
  return quantize(source,
                  storage.scaling == Scaling::kNone ? Quantization(storage.format) : storage);
}

at::Tensor choose_scales_with_aten(const Weight& source, Quantization target) {
  const std::int64_t rows = row_count(source.shape());
  const std::int64_t columns = column_count(source.shape());
  const at::Tensor values =
      decoded(in_basis_of(target.format, source), at::kFloat).view({rows, columns});
  const at::Tensor has_nan = values.isnan().any(1);
  const at::Tensor peaks =
      columns == 0 ? values.new_zeros({rows}) : values.abs_().nan_to_num_(0, 0).amax(1);
  return scales_from_peaks(peaks, has_nan, target);
}

Weight encode_with_aten(const Weight& source, Format format, const at::Tensor& scales) {
  at::Tensor values =
      decoded(in_basis_of(format, source), format == Format::kF64 ? at::kDouble : at::kFloat);
  if (scales.defined()) values.div_(along_rows(scales, values.dim()));
  // Whether a cast saturates depends on the type and on torch's version.
  values.clamp_(-traits(format).largest_code, traits(format).largest_code);
  if (traits(format).is_int8()) values.round_().nan_to_num_(0);
  return {values.to(traits(format).code_type), scales, source.layout().as(format)};
}

}  // namespace flyweight
