#include "flyweight/quant/weight.h"

#include <ATen/EmptyTensor.h>

#include <vector>

#include "flyweight/kernels/cpu/convert.h"
#include "flyweight/quant/devices.h"

namespace flyweight {
namespace {

Layout layout_of_codes(const at::Tensor& codes) {
  const std::optional<Format> format = format_of(codes.scalar_type());
  TORCH_CHECK_VALUE(format, "Weights cannot be stored as ", codes.scalar_type(), ".");
  return {*format, at::DimVector(codes.sizes())};
}

at::DimVector tile_counts(const Layout& layout) {
  return {kernels::ceil_div(row_count(layout.shape), layout.tile_rows),
          kernels::ceil_div(column_count(layout.shape), layout.tile_columns)};
}

void check_layout(const at::Tensor& codes, const at::Tensor& scales, const Layout& layout) {
  const FormatTraits& format = traits(layout.format);
  TORCH_CHECK_VALUE(
      codes.scalar_type() == format.code_type && codes.sizes().equals(layout.codes_shape()) &&
          !(format.has_blocks() && scales.defined()),
      "Codes of type ", codes.scalar_type(), " and shape ", codes.sizes(), " are not a ",
      format.name, " weight of shape ", at::IntArrayRef(layout.shape), ".");
  TORCH_CHECK_VALUE(can_rotate(layout.shape, layout.rotation), "A weight of shape ",
                    at::IntArrayRef(layout.shape), " cannot be rotated in groups of ",
                    layout.rotation, ".");
  if (layout.tile_columns != 0) {
    TORCH_CHECK_VALUE(layout.tile_rows > 0 && layout.tile_columns > 0 &&
                          layout.tile_columns % kernels::kLeastTileColumns == 0 &&
                          scales.defined() && scales.sizes().equals(tile_counts(layout)),
                      "A weight of shape ", at::IntArrayRef(layout.shape),
                      " lacks a scale for each tile of ", layout.tile_rows, " by ",
                      layout.tile_columns, ".");
  } else if (scales.defined()) {
    TORCH_CHECK_VALUE(scales.numel() == 1 || scales.numel() == row_count(layout.shape),
                      "A weight of shape ", at::IntArrayRef(layout.shape),
                      " needs one scale or one a row, not ", scales.sizes(), ".");
  }
}

/// The regular Hadamard matrix of order four, on each base-4 digit of the column's number.
at::Tensor rotate_with_aten(at::Tensor values, std::int32_t rotation) {
  for (std::int64_t stride = 1; stride < rotation && values.numel() > 0; stride *= 4) {
    const at::Tensor digits = values.view({-1, 4, stride});
    values = digits.sum(1, /*keepdim=*/true).mul_(0.5).sub(digits.flip(1)).view(values.sizes());
  }
  return values;
}

at::Tensor scale_of_each_value(const Weight& weight) {
  if (weight.scaling() != Scaling::kTile) return along_rows(weight.scales(), weight.codes().dim());
  return weight.scales()
      .repeat_interleave(weight.layout().tile_rows, 0)
      .narrow(0, 0, row_count(weight.shape()))
      .repeat_interleave(weight.layout().tile_columns, 1)
      .narrow(1, 0, column_count(weight.shape()))
      .reshape(weight.shape());
}

}  // namespace

at::DimVector Layout::codes_shape() const {
  if (!traits(format).has_blocks()) return shape;
  const kernels::BlockSize block = kernels::block_size(*traits(format).encoding);
  const std::int64_t columns = column_count(shape);
  TORCH_CHECK_VALUE(row_count(shape) * columns % block.values == 0, "The shape ",
                    at::IntArrayRef(shape), " is no whole number of ", traits(format).name,
                    " blocks.");
  if (columns % block.values != 0) return {row_count(shape) * columns / block.values, block.bytes};
  return {row_count(shape), columns / block.values * block.bytes};
}

Layout Layout::as(Format target) const {
  Layout result{target, shape};
  result.wants_precise_products = wants_precise_products;
  if (target != Format::kInt8Convrot) return result;
  result.rotation = format == target ? rotation : widest_rotation(shape);
  return result;
}

Layout Layout::with_shape(at::IntArrayRef new_shape) const {
  Layout result = *this;
  result.shape = at::DimVector(new_shape);
  if (!can_rotate(new_shape, rotation)) result.rotation = widest_rotation(new_shape);
  return result;
}

Weight::Weight(const at::Tensor& codes, const at::Tensor& scales)
    : Weight(codes, scales, layout_of_codes(codes)) {}

Weight::Weight(const at::Tensor& codes, const at::Tensor& scales, Layout layout)
    : codes_(codes.detach().resolve_neg().contiguous()), layout_(std::move(layout)) {
  check_layout(codes, scales, layout_);
  if (!scales.defined()) return;

  scales_ = scales.detach().to(device(), at::kFloat).contiguous();
  if (layout_.tile_columns == 0)
    scales_ = scales.numel() == 1 ? scales_.squeeze() : scales_.flatten();
}

Scaling Weight::scaling() const {
  if (!scales_.defined()) return Scaling::kNone;
  if (layout_.tile_columns != 0) return Scaling::kTile;
  return scales_.dim() == 0 ? Scaling::kTensor : Scaling::kRow;
}

std::int64_t Weight::stored_bytes() const {
  return static_cast<std::int64_t>(codes_.nbytes() + (scales_.defined() ? scales_.nbytes() : 0));
}

bool Weight::has_whole_rows() const {
  return !traits(format()).has_blocks() ||
         column_count(shape()) % kernels::block_size(*traits(format()).encoding).values == 0;
}

Weight Weight::to(at::Device device) const {
  return device == this->device() ? *this : with_codes(codes_.to(device));
}

Weight Weight::select_rows(const at::Tensor& indices) const {
  if (!has_whole_rows()) return Weight(decode(at::kFloat)).select_rows(indices);
  const at::Tensor rows = indices.to(device());
  Layout layout = layout_;
  layout.shape.front() = rows.numel();
  const at::Tensor codes = bits().index_select(0, rows).view(codes_.scalar_type());
  at::Tensor scales = scaling() == Scaling::kRow ? scales_.index_select(0, rows) : scales_;
  if (scaling() == Scaling::kTile) {
    scales = scales_.index_select(0, rows.floor_divide(std::exchange(layout.tile_rows, 1)));
  }
  return {codes, scales, layout};
}

Weight Weight::rotated(std::int32_t rotation) const {
  if (rotation == 1) return *this;
  if (!has_whole_rows() || (layout_.rotation != 1 && layout_.rotation != rotation)) {
    return Weight(decode(at::kFloat)).rotated(rotation);
  }
  Weight result = *this;
  result.layout_.rotation = layout_.rotation == rotation ? 1 : rotation;
  return result;
}

at::Tensor Weight::decode(at::ScalarType type) const {
  if (!has_kernels(device(), type) || !kernels_can_decode(*this) || is_plain(type) ||
      codes_.dim() < 2) {
    return decode_with_aten(*this, type);
  }
  at::Tensor values = kernel_output(shape(), type, device());
  if (values.numel() == 0) return values;
  const kernels::MatrixView source = as_matrix(*this).view();
  const kernels::MutableMatrix target = as_matrix(values.view({source.rows, source.columns}));
  if (device().is_cpu()) {
    kernels::convert(source, target, torch_threads());
  } else {
    run_on_cuda(kernels::cuda::Decode{source, target}, device());
  }
  return values;
}

Weight outline(const Layout& layout, Scaling scaling) {
  at::Tensor scales;
  if (scaling == Scaling::kTile) {
    scales = at::detail::empty_meta(tile_counts(layout), at::kFloat);
  } else if (scaling != Scaling::kNone) {
    scales = at::detail::empty_meta({scaling == Scaling::kRow ? row_count(layout.shape) : 1},
                                    at::kFloat);
  }
  return {at::detail::empty_meta(layout.codes_shape(), traits(layout.format).code_type), scales,
          layout};
}

at::Tensor along_rows(const at::Tensor& scales, std::int64_t dimensions) {
  if (scales.dim() == 0) return scales;
  std::vector<std::int64_t> shape(dimensions, 1);
  shape.front() = scales.numel();
  return scales.view(shape);
}

at::Tensor decode_with_aten(const Weight& weight, at::ScalarType type) {
  const at::Tensor& codes = weight.codes();
  if (codes.is_meta()) return at::detail::empty_meta(weight.shape(), type);
  const std::int32_t rotation = weight.layout().rotation;
  if (!weight.scales().defined() && rotation == 1 && !traits(weight.format()).has_blocks()) {
    return codes.to(type, /*non_blocking=*/false, /*copy=*/true);
  }
  const at::ScalarType wide = weight.format() == Format::kF64 ? at::kDouble : at::kFloat;
  // Only kernels read blocks.
  const at::Device reader = has_kernels(weight.device()) ? weight.device() : at::kCPU;
  at::Tensor values =
      traits(weight.format()).has_blocks()
          ? weight.rotated(rotation).to(reader).decode(at::kFloat).to(weight.device())
          : codes.to(wide, /*non_blocking=*/false, /*copy=*/true);
  if (weight.scales().defined()) values.mul_(scale_of_each_value(weight));
  return rotate_with_aten(values, rotation).to(type);
}

}  // namespace flyweight
