#include "flyweight/io/weight_file.h"

#include <algorithm>
#include <array>

#include "flyweight/io/markers.h"
#include "flyweight/io/text.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// ai-toolkit's convrot8: the codes, and the bytes of an f32 scale for each row.
constexpr std::string_view kToolkitCodes = "cr8_qdata";
constexpr std::string_view kToolkitScales = "cr8_scales";

constexpr std::array<std::string_view, 4> kScales{"weight_scale", "scale_weight",
                                                  "weight_scale_inv", kToolkitScales};
/// Products that round their inputs measure each token instead.
constexpr std::array<std::string_view, 2> kInputScales{"input_scale", "scale_input"};

constexpr std::int64_t kUsualTileSize = 128;
constexpr std::int64_t kMostTileSize = 1 << 16;
constexpr std::int64_t kMostRotation = 1 << 16;

struct ForeignLayout {
  std::string_view suffix;
  std::string_view name;
};

constexpr std::array<ForeignLayout, 9> kForeignLayouts{{
    {".quant_state.bitsandbytes__nf4", "bitsandbytes NF4"},
    {".quant_state.bitsandbytes__fp4", "bitsandbytes FP4"},
    {".weight.absmax", "bitsandbytes NF4 or FP4"},
    {".SCB", "bitsandbytes INT8"},
    {".weight_scale_2", "nvfp4"},
    {".wscales", "SVDQuant"},
    {".qweight", "SVDQuant, GPTQ or AWQ"},
    {".weight_zero_point", "asymmetric integer"},
    {".pre_quant_scale", "smoothed (pre_quant_scale)"},
}};

bool is_one_of(std::string_view text, std::span<const std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

void refuse_foreign_layouts(const Checkpoint& checkpoint, const std::set<std::string>& own_names) {
  for (const auto& [suffix, layout] : kForeignLayouts) {
    for (const auto& [name, record] : checkpoint.records()) {
      if (name.ends_with(suffix) && !own_names.contains(name)) {
        refuse_quantization(checkpoint, layout, name);
      }
    }
  }
}

/// Sets the tiles of which a grid of scales covers the weight, or returns false.
bool find_tiles(at::IntArrayRef grid, std::int64_t declared_size, Layout& layout) {
  if (layout.shape.size() != 2) return false;
  const auto covers = [&](std::int64_t rows, std::int64_t columns) {
    if (columns <= 0 || columns > kMostTileSize || columns % kernels::kLeastTileColumns != 0 ||
        kernels::ceil_div(layout.shape[0], rows) != grid[0] ||
        kernels::ceil_div(layout.shape[1], columns) != grid[1]) {
      return false;
    }
    layout.tile_rows = static_cast<std::int32_t>(rows);
    layout.tile_columns = static_cast<std::int32_t>(columns);
    return true;
  };
  if (grid.size() == 3 && grid[2] == 1 && grid[1] > 0) {  // groups within each row
    const bool even = layout.shape[1] % grid[1] == 0;
    return covers(1, declared_size == 0 && even ? layout.shape[1] / grid[1] : declared_size);
  }
  if (grid.size() != 2) return false;
  if (declared_size != 0) return covers(declared_size, declared_size);
  // No two powers of two give the same grid, unless it has one tile.
  for (std::int64_t size = kernels::kLeastTileColumns; size <= kMostTileSize; size *= 2) {
    if (!covers(size, size)) continue;
    // Tiles of another size may fit exactly. Only the usual size is then a safe guess.
    const std::int64_t even = layout.shape[1] / std::max<std::int64_t>(1, grid[1]);
    const bool has_rival = even != size && even % kernels::kLeastTileColumns == 0 &&
                           layout.shape[0] == grid[0] * even && layout.shape[1] == grid[1] * even;
    return size == kUsualTileSize || !has_rival;
  }
  return false;
}

Scaling scaling_of(const Checkpoint& checkpoint, const std::string& name, const Marker& marker,
                   Layout& layout) {
  const TensorRecord& scale = checkpoint.records().at(name);
  const std::int64_t count = c10::multiply_integers(scale.shape);
  const std::int64_t rows = row_count(layout.shape);
  if (name.ends_with(kToolkitScales)) {
    if (scale.type == at::kByte && count / 4 == rows && count % 4 == 0) return Scaling::kRow;
  } else if (scale.type == at::kFloat8_e8m0fnu || (scale.type == at::kByte && count > 1)) {
    refuse_quantization(checkpoint, "mxfp8", name);
  } else if (scale.type && c10::isFloatingType(*scale.type)) {
    if (count == 1) return Scaling::kTensor;
    if (count == rows && row_count(scale.shape) == rows) return Scaling::kRow;
    if (find_tiles(scale.shape, marker.tile_size, layout)) return Scaling::kTile;
  }
  C10_THROW_ERROR(
      ValueError,
      c10::str("In ", checkpoint.path().string(), ", ", name, " is ", scale.type_name, " of shape ",
               at::IntArrayRef(scale.shape), ". A weight of shape ", at::IntArrayRef(layout.shape),
               " needs one floating-point scale, one a row, or one a tile, with the tiles' size as "
               "`group_size` in its marker unless that is 128."));
}

/// Before scales and rotations. Nullopt for a tensor that is no weight.
std::optional<Layout> layout_of_codes(const TensorRecord& record, const Marker& marker,
                                      const std::string& where) {
  const auto marked = std::ranges::find(all_formats(), marker.format, &FormatTraits::marker_name);
  if (marked != all_formats().end() && marked->has_blocks()) {
    const kernels::BlockSize block = kernels::block_size(*marked->encoding);
    double values = 1;  // in floating point, which cannot overflow
    for (const std::int64_t size : marker.shape) values *= size > 0 ? static_cast<double>(size) : 0;
    Layout layout{marked->format, at::DimVector(marker.shape.begin(), marker.shape.end())};
    TORCH_CHECK_VALUE(
        record.type == at::kByte && values > 0 && marker.shape.size() <= kMostRank &&
            values / block.values * block.bytes == static_cast<double>(record.bytes) &&
            at::IntArrayRef(layout.codes_shape()).equals(record.shape),
        where, " is not the ", marker.format, " blocks that its marker describes.");
    return layout;
  }
  if (record.blocks) return record.blocks;
  if (!record.type || !format_of(*record.type)) return std::nullopt;
  return Layout{*format_of(*record.type), at::DimVector(record.shape.begin(), record.shape.end())};
}

std::optional<Weight> form_of(const Checkpoint& checkpoint, const WeightFile::Entry& entry,
                              const Marker& marker) {
  const std::string where = c10::str("In ", checkpoint.path().string(), ", ", entry.codes);
  const TensorRecord& record = checkpoint.records().at(entry.codes);
  std::optional<Layout> layout = layout_of_codes(record, marker, where);
  const bool has_blocks = layout && traits(layout->format).has_blocks();
  const bool is_toolkit = entry.codes.ends_with(kToolkitCodes);
  if (entry.scale.empty()) {
    // A marker can outlive its layer's quantization; the weight's own type decides.
    const bool is_8_bit = record.type && c10::elementSize(*record.type) == 1 && !has_blocks;
    TORCH_CHECK_VALUE(!is_toolkit && (!is_8_bit || marker.format.empty()), where, " is marked ",
                      is_toolkit ? "convrot8" : marker.format, " but has no weight_scale.");
    if (!layout || layout->format == Format::kInt8) return std::nullopt;
  }
  TORCH_CHECK_VALUE(entry.scale.empty() || (layout && !has_blocks), "In ",
                    checkpoint.path().string(), ", ", entry.scale, " is unused: ", entry.codes,
                    " is ", record.type_name, ", which takes no scale.");
  const std::int64_t rotation =
      is_toolkit && marker.rotation == 1 ? widest_rotation(layout->shape) : marker.rotation;
  if (rotation != 1) {
    TORCH_CHECK_VALUE(layout->format == Format::kInt8, where, " is marked convrot, but is ",
                      record.type_name, " and not I8.");
    TORCH_CHECK_VALUE(rotation <= kMostRotation && can_rotate(layout->shape, rotation), where,
                      " of shape ", at::IntArrayRef(layout->shape),
                      " cannot have convrot in groups of ", rotation,
                      ": a group is a power of four that divides the row.");
    layout->format = Format::kInt8Convrot;
    layout->rotation = static_cast<std::int32_t>(rotation);
  }
  layout->wants_precise_products = marker.wants_precise_products;
  const Scaling scaling =
      entry.scale.empty() ? Scaling::kNone : scaling_of(checkpoint, entry.scale, marker, *layout);
  return outline(*layout, scaling);
}

}  // namespace

WeightFile::WeightFile(const std::filesystem::path& path, const std::set<std::string>& own_names)
    : checkpoint_(path) {
  refuse_foreign_layouts(checkpoint_, own_names);
  const std::string file = checkpoint_.path().string();
  std::vector<std::string> companions;
  std::set<std::string> names;
  for (const auto& [name, record] : checkpoint_.records()) {
    const auto [layer, leaf] = split_last(name);
    const bool own = own_names.contains(name);
    if (!own &&
        (leaf == kMarkerLeaf || is_one_of(leaf, kScales) || is_one_of(leaf, kInputScales))) {
      companions.push_back(name);
    } else if (own || (leaf != kLegacyMarkerLeaf && !name.ends_with("comfy_attention.config"))) {
      const std::string entry = leaf == kToolkitCodes ? layer + "weight" : name;
      TORCH_CHECK_VALUE(names.insert(entry).second, "In ", file, ", ", entry, " appears twice.");
      entries_[entry].codes = name;
    }
  }
  std::map<std::string, Marker> markers = read_markers(checkpoint_, names);
  for (const std::string& name : companions) {
    const auto [layer, leaf] = split_last(name);
    const auto weight = entries_.find(layer + "weight");
    TORCH_CHECK_VALUE(weight != entries_.end(), "In ", file, ", ", name, " is unused: there is no ",
                      layer, "weight for it to scale.");
    if (!is_one_of(leaf, kScales)) continue;
    TORCH_CHECK_VALUE(weight->second.scale.empty(), "In ", file, ", ", weight->first,
                      " has two scales, ", weight->second.scale, " and ", name,
                      ", so one would be unused.");
    weight->second.scale = name;
  }
  for (auto& [name, entry] : entries_) entry.form = form_of(checkpoint_, entry, markers[name]);
}

std::vector<std::int64_t> WeightFile::shape(const std::string& name) const {
  const std::optional<Weight>& form = entries_.at(name).form;
  return form ? form->shape().vec() : record(name).shape;
}

LazyWeight::Pointer WeightFile::lazy_weight(const std::string& name) const {
  const std::string file = checkpoint_.path().string();
  const auto& [codes, scale, form] = entries_.at(name);
  TORCH_CHECK_VALUE(form, "In ", file, ", ", name, " is ", record(name).type_name,
                    record(name).type == at::kChar ? " with no weight_scale" : "",
                    ", which is not a weight format that Flyweight reads.");
  at::Tensor scales;
  if (!scale.empty()) {
    scales = checkpoint_.read(scale);
    if (scale.ends_with(kToolkitScales)) scales = scales.flatten().view(at::kFloat);
    scales = scales.to(at::kFloat).view(form->scales().sizes());
    TORCH_CHECK_VALUE(scales.isfinite().all().item<bool>(), "In ", file, ", ", scale,
                      " holds infinity or NaN. The file is damaged.");
  }
  return std::make_shared<LazyWeight>(checkpoint_.locate(codes), scales, form->layout());
}

}  // namespace flyweight
