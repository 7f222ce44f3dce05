#include "flyweight/quant/weight.h"

#include <vector>

#include "flyweight/kernels/cpu/convert.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

Format format_of_codes(const at::Tensor& codes) {
  const std::optional<Format> format = format_of(codes.scalar_type());
  TORCH_CHECK_VALUE(format, "Weights cannot be stored as ", codes.scalar_type(), ".");
  return *format;
}

}  // namespace

Weight::Weight(const at::Tensor& codes, const at::Tensor& scales)
    : codes_(codes.detach().resolve_neg().contiguous()), format_(format_of_codes(codes)) {
  if (!scales.defined()) return;
  TORCH_CHECK_VALUE(scales.numel() == 1 || scales.numel() == row_count(shape()),
                    "A weight of shape ", shape(), " needs one scale or one a row, not ",
                    scales.sizes(), ".");
  scales_ = scales.detach().to(device(), at::kFloat).contiguous();
  scales_ = scales.numel() == 1 ? scales_.squeeze() : scales_.flatten();
}

Scaling Weight::scaling() const {
  if (!scales_.defined()) return Scaling::kNone;
  return scales_.dim() == 0 ? Scaling::kTensor : Scaling::kRow;
}

std::int64_t Weight::stored_bytes() const {
  return static_cast<std::int64_t>(codes_.nbytes() + (scales_.defined() ? scales_.nbytes() : 0));
}

Weight Weight::to(at::Device device) const {
  return device == this->device() ? *this : Weight(codes_.to(device), scales_);
}

Weight Weight::select_rows(const at::Tensor& indices) const {
  const at::Tensor rows = indices.to(device());
  // Not every device can index FP8.
  const at::Tensor bits = codes_.element_size() == 1 ? codes_.view(at::kByte) : codes_;
  return Weight(bits.index_select(0, rows).view(codes_.scalar_type()),
                scaling() == Scaling::kRow ? scales_.index_select(0, rows) : scales_);
}

at::Tensor Weight::decode(at::ScalarType type) const {
  const bool kernel_writes = type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
  if (!kernel_writes || !kernels_can_read(codes_) || is_plain(type) || codes_.dim() < 2) {
    return decode_with_aten(*this, type);
  }
  at::Tensor values = kernel_output(shape(), type);
  kernels::convert(as_matrix(codes_, scales_).view(), as_matrix(values), torch_threads());
  return values;
}

at::Tensor along_rows(const at::Tensor& scales, std::int64_t dimensions) {
  if (scales.dim() == 0) return scales;
  std::vector<std::int64_t> shape(dimensions, 1);
  shape.front() = scales.numel();
  return scales.view(shape);
}

at::Tensor decode_with_aten(const Weight& weight, at::ScalarType type) {
  const at::Tensor& codes = weight.codes();
  if (!weight.scales().defined()) return codes.to(type, /*non_blocking=*/false, /*copy=*/true);
  const at::ScalarType wide = weight.format() == Format::kF64 ? at::kDouble : at::kFloat;
  return codes.to(wide, /*non_blocking=*/false, /*copy=*/true)
      .mul_(along_rows(weight.scales(), codes.dim()))
      .to(type);
}

}  // namespace flyweight
