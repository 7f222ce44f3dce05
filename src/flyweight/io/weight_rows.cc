#include "flyweight/io/weight_rows.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include <algorithm>

#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

at::Tensor decoded(const LazyWeight& weight) {
  const Weight stored = weight.values();
  at::Tensor values = stored.decode(at::kFloat);
  release_pages(stored.codes());
  return values;
}

LazyWeight::Pointer in_memory(const at::Tensor& values) {
  return std::make_shared<LazyWeight>(Weight(values));
}

LazyWeight::Pointer in_file(std::vector<FileRange> ranges, const at::Tensor& scales,
                            const Layout& layout) {
  FileTensor codes{std::move(ranges), traits(layout.format).code_type,
                   at::IntArrayRef(layout.codes_shape()).vec()};
  return std::make_shared<LazyWeight>(std::move(codes), scales, layout);
}

bool has_rows_in_file(const LazyWeight& weight) {
  return weight.file() && weight.form().has_whole_rows();
}

/// [rows], or [rows, tiles across].
at::Tensor scales_by_row(const LazyWeight& weight, std::int64_t first_row, std::int64_t rows) {
  const at::Tensor& scales = weight.file_scales();
  switch (weight.form().scaling()) {
    case Scaling::kNone: return at::ones({rows}, at::kFloat);
    case Scaling::kTensor: return scales.reshape({1}).expand({rows});
    case Scaling::kRow: return scales.narrow(0, first_row, rows);
    case Scaling::kTile: break;
  }
  return scales.index_select(
      0, at::arange(first_row, first_row + rows).floor_divide(weight.form().layout().tile_rows));
}

}  // namespace

LazyWeight::Pointer cut_rows(const LazyWeight::Pointer& weight, std::int64_t first_row,
                             std::int64_t rows) {
  const Weight& form = weight->form();
  if (rows == row_count(form.shape())) return weight;
  if (!has_rows_in_file(*weight))
    return in_memory(decoded(*weight).narrow(0, first_row, rows).clone());
  Layout layout = form.layout();
  layout.shape.front() = rows;
  at::Tensor scales = weight->file_scales();
  if (form.scaling() == Scaling::kTile && first_row % layout.tile_rows == 0) {
    scales =
        scales.narrow(0, first_row / layout.tile_rows, kernels::ceil_div(rows, layout.tile_rows));
  } else if (form.scaling() == Scaling::kTile || form.scaling() == Scaling::kRow) {
    scales = scales_by_row(*weight, first_row, rows);
    layout.tile_rows = std::min(layout.tile_rows, 1);
  }
  return in_file(weight->file()->rows(first_row, rows).ranges, scales, layout);
}

LazyWeight::Pointer stack_rows(std::span<const LazyWeight::Pointer> parts) {
  const LazyWeight& first = *parts.front();
  if (parts.size() == 1) return parts.front();
  Layout layout = first.form().layout();
  const bool alike = std::ranges::all_of(parts, [&](const LazyWeight::Pointer& part) {
    const Layout& own = part->form().layout();
    return has_rows_in_file(*part) && own.format == layout.format &&
           own.rotation == layout.rotation && own.tile_columns == layout.tile_columns;
  });
  std::vector<at::Tensor> tensors;
  if (!alike) {
    for (const LazyWeight::Pointer& part : parts) tensors.push_back(decoded(*part));
    return in_memory(at::cat(tensors));
  }

  std::vector<FileRange> ranges;
  layout.shape.front() = 0;
  bool one_scale = true;
  for (const LazyWeight::Pointer& part : parts) {
    const Weight& form = part->form();
    std::ranges::copy(part->file()->ranges, std::back_inserter(ranges));
    tensors.push_back(scales_by_row(*part, 0, row_count(form.shape())));
    layout.shape.front() += row_count(form.shape());
    layout.wants_precise_products |= form.layout().wants_precise_products;
    one_scale =
        one_scale && form.scaling() == first.form().scaling() &&
        (form.scaling() == Scaling::kNone ||
         (form.scaling() == Scaling::kTensor && part->file_scales().equal(first.file_scales())));
  }
  layout.tile_rows = std::min(layout.tile_rows, 1);
  return in_file(std::move(ranges), one_scale ? first.file_scales() : at::cat(tensors), layout);
}

LazyWeight::Pointer reshaped(const LazyWeight::Pointer& weight, at::IntArrayRef shape) {
  const Weight& form = weight->form();
  if (form.shape() == shape) return weight;
  const bool scales_fit =
      form.scaling() == Scaling::kNone || form.scaling() == Scaling::kTensor ||
      (form.scaling() == Scaling::kRow && row_count(shape) == row_count(form.shape()));
  if (!weight->file() || !scales_fit || form.layout().rotation != 1) {
    return in_memory(decoded(*weight).view(shape));
  }
  return in_file(weight->file()->ranges, weight->file_scales(), form.layout().with_shape(shape));
}

}  // namespace flyweight
