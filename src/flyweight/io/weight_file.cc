#include "flyweight/io/weight_file.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>

#include "flyweight/io/json.h"
#include "flyweight/io/text.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

constexpr std::string_view kMarker = "comfy_quant";
constexpr std::array<std::string_view, 3> kScales{"weight_scale", "scale_weight",
                                                  "weight_scale_inv"};
/// These matter only to products that round their inputs to 8 bits.
constexpr std::array<std::string_view, 2> kInputScales{"input_scale", "scale_input"};

struct ForeignLayout {
  std::string_view suffix;
  std::string_view name;
};

constexpr std::array<ForeignLayout, 7> kForeignLayouts{{
    {".pre_quant_scale", "smoothed (pre_quant_scale)"},
    {".weight_scale_2", "nvfp4"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".qweight", "SVDQuant, GPTQ or AWQ"},
    {".weight_zero_point", "asymmetric integer"},
    {".cr8_qdata", "convrot8"},
}};

constexpr std::array<std::pair<std::string_view, Format>, 5> kMarkerFormats{{
    {"float8_e4m3fn", Format::kFp8E4M3},
    {"float8_e4m3fn_rowwise", Format::kFp8E4M3},
    {"float8_e5m2", Format::kFp8E5M2},
    {"int8_tensorwise", Format::kInt8},
    {"int8_rowwise", Format::kInt8},
}};

/// "a.b.weight" is {"a.b.", "weight"}.
std::pair<std::string, std::string> split_last(const std::string& name) {
  const std::size_t start = name.rfind('.') + 1;  // 0 if there is no dot
  return {name.substr(0, start), name.substr(start)};
}

bool is_one_of(std::string_view text, std::span<const std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

struct Marker {
  std::string format;
  bool rotated = false;
};

Marker read_marker(const Json& json) {
  if (json.is_string()) return {json.get<std::string>()};
  const bool rotated = json.value("convrot", false) ||
                       (json.contains("params") && json.at("params").value("convrot", false));
  return {json.at("format").get<std::string>(), rotated};
}

void check_marker(const WeightFile& file, const std::string& weight, const Marker& marker) {
  const std::string where = c10::str("In ", file.checkpoint().path().string(), ", ", weight);
  const auto* known = std::ranges::find(kMarkerFormats, marker.format,
                                        &decltype(kMarkerFormats)::value_type::first);
  TORCH_CHECK_VALUE(known != kMarkerFormats.end() && !marker.rotated, where, " is stored as ",
                    marker.format, marker.rotated ? " with convrot" : "",
                    ", which Flyweight does not read.");
  // The header's names may differ from the tensors' by a prefix.
  if (!file.entries().contains(weight)) return;
  const TensorRecord& record = file.record(weight);
  // A marker can outlive its layer's quantization; the weight's own type decides.
  const bool is_8_bit = record.type && c10::elementSize(*record.type) == 1;
  TORCH_CHECK_VALUE(!is_8_bit || !file.entries().at(weight).scale.empty(), where, " is marked ",
                    marker.format, " but has no weight_scale.");
}

void check_header_markers(const WeightFile& file) {
  for (const auto& [path, metadata] : file.checkpoint().files()) {
    const auto text = metadata.find("_quantization_metadata");
    if (text == metadata.end()) continue;
    read_json(text->second, "The quantization metadata of " + path.string(), [&](const Json& json) {
      for (const auto& [layer, marker] : json.at("layers").get_ref<const Json::object_t&>()) {
        check_marker(file, layer + ".weight", read_marker(marker));
      }
    });
  }
}

void check_tensor_markers(const WeightFile& file) {
  const Checkpoint& checkpoint = file.checkpoint();
  for (const auto& [weight, entry] : file.entries()) {
    for (const std::string& name : entry.companions) {
      if (!name.ends_with(kMarker)) continue;
      const at::Tensor bytes = checkpoint.map(name);
      const std::string_view text(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
      check_marker(
          file, weight,
          read_json(text, c10::str("In ", checkpoint.path().string(), ", ", name), read_marker));
      release_pages(bytes);
    }
  }
}

/// One value, or a column of one value a row.
void check_scale(const WeightFile& file, const std::string& weight, const std::string& scale) {
  TORCH_CHECK_VALUE(file.storage(weight), "In ", file.checkpoint().path().string(), ", ", scale,
                    " is unused: ", weight, " is ", file.record(weight).type_name,
                    ", which is not a weight format that Flyweight reads.");
  const TensorRecord& record = file.record(scale);
  const at::IntArrayRef weight_shape = file.record(weight).shape;
  const std::int64_t count = c10::multiply_integers(record.shape);
  const std::int64_t rows = row_count(weight_shape);
  TORCH_CHECK_VALUE(record.type && c10::isFloatingType(*record.type) &&
                        (count == 1 || (count == rows && row_count(record.shape) == rows)),
                    "In ", file.checkpoint().path().string(), ", ", scale, " is ", record.type_name,
                    " of shape ", at::IntArrayRef(record.shape), ". A weight of shape ",
                    weight_shape, " needs one floating-point scale, or one a row.");
}

std::string marker_text(Format format) {
  return Json{{"format", traits(format).comfy_name}}.dump();
}

bool has_marker(const std::string& name, Quantization storage) {
  return storage.scaling != Scaling::kNone && split_last(name).second == "weight";
}

/// ComfyUI's layout has no place for a scale on a wide type or on anything but a `weight`.
bool is_storable(const std::string& name, const Weight& weight) {
  return weight.scaling() == Scaling::kNone ||
         (traits(weight.format()).quantized() && split_last(name).second == "weight");
}

}  // namespace

WeightFile::WeightFile(const std::filesystem::path& path, const std::set<std::string>& own_names)
    : checkpoint_(path) {
  const std::string file = checkpoint_.path().string();
  std::vector<std::string> companions;
  for (const auto& [name, record] : checkpoint_.records()) {
    const std::string leaf = split_last(name).second;
    if (own_names.contains(name)) {
      entries_[name];
    } else if (leaf == kMarker || is_one_of(leaf, kScales) || is_one_of(leaf, kInputScales)) {
      companions.push_back(name);
    } else if (leaf != "scaled_fp8" && !name.ends_with("comfy_attention.config")) {
      for (const auto& [suffix, layout] : kForeignLayouts) {
        TORCH_CHECK_VALUE(!name.ends_with(suffix), file, " holds ", layout, " weights (", name,
                          "), which Flyweight does not read.");
      }
      entries_[name];
    }
  }
  for (const std::string& name : companions) {
    const auto [layer, leaf] = split_last(name);
    const auto weight = entries_.find(layer + "weight");
    TORCH_CHECK_VALUE(weight != entries_.end(), "In ", file, ", ", name, " is unused: there is no ",
                      layer, "weight for it to scale.");
    Entry& entry = weight->second;
    entry.companions.push_back(name);
    if (!is_one_of(leaf, kScales)) continue;
    TORCH_CHECK_VALUE(entry.scale.empty(), "In ", file, ", ", weight->first, " has two scales, ",
                      entry.scale, " and ", name, ", so one would be unused.");
    entry.scale = name;
  }
  check_header_markers(*this);
  check_tensor_markers(*this);
  for (const auto& [name, entry] : entries_) {
    if (!entry.scale.empty()) check_scale(*this, name, entry.scale);
  }
}

std::optional<Quantization> WeightFile::storage(const std::string& name) const {
  const std::optional<at::ScalarType> type = record(name).type;
  if (!type || !format_of(*type)) return std::nullopt;
  const Format format = format_of(*type).value();
  const std::string& scale = entries_.at(name).scale;
  if (format == Format::kInt8 && scale.empty()) return std::nullopt;
  if (scale.empty() || !traits(format).quantized()) return Quantization(format, Scaling::kNone);
  const bool one_value = c10::multiply_integers(record(scale).shape) == 1;
  return Quantization(format, one_value ? Scaling::kTensor : Scaling::kRow);
}

LazyWeight::Pointer WeightFile::lazy_weight(const std::string& name) const {
  const std::string file = checkpoint_.path().string();
  const std::string& scale = entries_.at(name).scale;
  TORCH_CHECK_VALUE(storage(name), "In ", file, ", ", name, " is ", record(name).type_name,
                    record(name).type == at::kChar ? " with no weight_scale" : "",
                    ", which is not a weight format that Flyweight reads.");
  at::Tensor scales;
  if (!scale.empty()) {
    scales = checkpoint_.read(scale).to(at::kFloat);
    TORCH_CHECK_VALUE(scales.isfinite().all().item<bool>(), "In ", file, ", ", scale,
                      " holds infinity or NaN. The file is damaged.");
  }
  return std::make_shared<LazyWeight>(checkpoint_.locate(name), scales);
}

std::vector<TensorDeclaration> declare_weight(const std::string& name, at::IntArrayRef shape,
                                              Quantization storage) {
  std::vector<TensorDeclaration> tensors{{name, traits(storage.format).code_type, shape.vec()}};
  if (!has_marker(name, storage)) return tensors;
  std::vector<std::int64_t> scale_shape;
  if (storage.scaling == Scaling::kRow && row_count(shape) != 1)
    scale_shape = {row_count(shape), 1};
  tensors.push_back({name + "_scale", at::kFloat, scale_shape});
  tensors.push_back({split_last(name).first + std::string(kMarker),
                     at::kByte,
                     {std::ssize(marker_text(storage.format))}});
  return tensors;
}

void write_weight(SafetensorsWriter& writer, const std::string& name, const Weight& weight) {
  writer.write(name, weight.codes());
  release_pages(weight.codes());
  if (weight.scaling() == Scaling::kNone) return;
  writer.write(name + "_scale", along_rows(weight.scales(), 2));
  std::string marker = marker_text(weight.format());
  writer.write(split_last(name).first + std::string(kMarker),
               at::from_blob(marker.data(), {std::ssize(marker)}, at::kByte));
}

void save_weights(const std::filesystem::path& path,
                  const std::map<std::string, LazyWeight::Pointer>& weights,
                  const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata) {
  std::vector<TensorDeclaration> declarations;
  for (const auto& [name, lazy] : weights) {
    const Weight& weight = lazy->form();
    const Quantization storage = is_storable(name, weight)
                                     ? Quantization(weight.format(), weight.scaling())
                                     : Quantization(Format::kF32);
    std::ranges::move(declare_weight(name, weight.shape(), storage),
                      std::back_inserter(declarations));
  }
  for (const auto& [name, tensor] : tensors) {
    declarations.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  SafetensorsWriter writer(path, std::move(declarations), metadata);
  for (const auto& [name, lazy] : weights) {
    const Weight weight = lazy->values();
    write_weight(writer, name,
                 is_storable(name, weight) ? weight : Weight(weight.decode(at::kFloat)));
  }
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.commit();
}

}  // namespace flyweight
