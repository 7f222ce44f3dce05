#include "flyweight/io/markers.h"

#include <algorithm>
#include <array>

#include "flyweight/io/json.h"
#include "flyweight/io/naming/components.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

using Markers = std::map<std::string, Marker>;

constexpr std::int64_t kMostMarkerBytes = 1 << 16;
constexpr std::int64_t kDefaultRotation = 256;

/// Other tools' names for formats that we read. The scale's shape tells them apart.
constexpr std::array<std::string_view, 5> kOtherNames{"float8_e4m3fn_rowwise",
                                                      "float8_e4m3fn_blockwise", "int8_rowwise",
                                                      "int8_blockwise", "convrot8"};

/// A setting may lie beside the format or among its `params`.
template <class T>
T setting(const Json& json, const char* key, const T& otherwise) {
  const auto params = json.find("params");
  for (const Json* holder : {&json, params == json.end() ? &json : &*params}) {
    const auto found = holder->find(key);
    if (found != holder->end() && !found->is_null()) return found->get<T>();
  }
  return otherwise;
}

/// Casting a float that is out of range would be undefined.
std::int64_t whole_number(const Json& json) {
  return json.is_number_integer() ? json.get<std::int64_t>() : -1;
}

Marker parse_marker(const Json& json) {
  if (json.is_string()) return {json.get<std::string>()};
  Marker marker{json.at("format").get<std::string>()};
  if (setting(json, "convrot", false)) {
    marker.rotation = whole_number(setting<Json>(json, "convrot_groupsize", kDefaultRotation));
  }
  marker.tile_size = whole_number(setting<Json>(json, "group_size", 0));
  for (const Json& size : setting(json, "block_shape", Json::array())) {
    marker.shape.push_back(whole_number(size));
  }
  marker.wants_precise_products = setting(json, "full_precision_matrix_mult", false);
  return marker;
}

void read_legacy_marker(const Checkpoint& checkpoint, const std::set<std::string>& weights,
                        Markers& markers) {
  for (const auto& [name, record] : checkpoint.records()) {
    const std::optional<std::string> prefix = without_suffix(name, kLegacyMarkerLeaf);
    if (!prefix || record.shape != std::vector<std::int64_t>{2}) continue;
    for (auto weight = weights.lower_bound(*prefix);
         weight != weights.end() && weight->starts_with(*prefix); ++weight) {
      markers[*weight].wants_precise_products = true;
    }
  }
}

void read_marker_tensors(const Checkpoint& checkpoint, Markers& markers) {
  for (const auto& [name, record] : checkpoint.records()) {
    const std::optional<std::string> layer = without_suffix(name, kMarkerLeaf);
    if (!layer) continue;
    const std::string what = c10::str("In ", checkpoint.path().string(), ", ", name);
    TORCH_CHECK_VALUE(record.bytes <= kMostMarkerBytes, what, " has ", record.bytes,
                      " bytes, and the limit for a marker is ", kMostMarkerBytes, ".");
    const at::Tensor bytes = checkpoint.read(name);
    markers[*layer + "weight"] = read_json(
        {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}, what, parse_marker);
  }
}

/// A header's names may have or lack the prefix of the tensors'.
void place_marker(const Checkpoint& checkpoint, const std::set<std::string>& weights,
                  const std::string& layer, const Marker& marker, Markers& markers) {
  const std::string name = layer + ".weight";
  std::set<std::string> found;
  for (const std::string_view prefix : known_prefixes()) {
    for (const std::string& candidate :
         {std::string(prefix) + name, without_prefix(name, prefix).value_or(name)}) {
      if (weights.contains(candidate)) found.insert(candidate);
    }
  }
  if (weights.contains(name)) found = {name};
  // Reading rotated codes as plain ones would give a wrong model and no error.
  TORCH_CHECK_VALUE(found.size() == 1 || marker.rotation == 1, "The header of ",
                    checkpoint.path().string(), " says that ", layer, " has convrot, but ",
                    found.size(), " of its weights have that name.");
  if (found.empty()) found = {name};
  for (const std::string& weight : found) markers[weight] = marker;
}

Marker parse_toolkit_marker(const Json& json) {
  Marker marker{json.at("qtype").get<std::string>()};
  marker.rotation = whole_number(setting<Json>(json.value("attrs", Json()), "cr8_rot_size", 1));
  return marker;
}

void read_header_markers(const Checkpoint& checkpoint, const std::set<std::string>& weights,
                         Markers& markers) {
  for (const auto& [path, metadata] : checkpoint.files()) {
    const auto read = [&, &path = path, &metadata = metadata](std::string_view key,
                                                              const char* list, auto parse) {
      const auto text = metadata.find(std::string(key));
      if (text == metadata.end()) return;
      read_json(
          text->second, "The quantization metadata of " + path.string(), [&](const Json& json) {
            for (const auto& [layer, marker] : json.at(list).get_ref<const Json::object_t&>()) {
              place_marker(checkpoint, weights, layer, parse(marker), markers);
            }
          });
    };
    read(kToolkitMarkersKey, "modules", parse_toolkit_marker);
    read(kMarkersKey, "layers", parse_marker);
  }
}

}  // namespace

Markers read_markers(const Checkpoint& checkpoint, const std::set<std::string>& weights) {
  Markers markers;
  read_legacy_marker(checkpoint, weights, markers);
  read_marker_tensors(checkpoint, markers);
  read_header_markers(checkpoint, weights, markers);
  for (const auto& [weight, marker] : markers) {
    if (std::ranges::count(all_formats(), marker.format, &FormatTraits::marker_name) == 0 &&
        std::ranges::count(kOtherNames, marker.format) == 0) {
      refuse_quantization(checkpoint, marker.format, weight);
    }
  }
  return markers;
}

std::string marker_text(const Weight& form) {
  const Layout& layout = form.layout();
  Json json{{"format", traits(layout.format).marker_name}};
  if (layout.rotation != 1)
    json.update({{"convrot", true}, {"convrot_groupsize", layout.rotation}});
  if (layout.tile_columns != 0) {
    if (layout.format != Format::kFp8E5M2) {
      json["format"] =
          layout.format == Format::kFp8E4M3 ? "float8_e4m3fn_blockwise" : "int8_blockwise";
    }
    json["group_size"] = layout.tile_columns;
  }
  if (traits(layout.format).has_blocks()) json["block_shape"] = form.shape().vec();
  if (layout.wants_precise_products) json["full_precision_matrix_mult"] = true;
  return json.dump();
}

void refuse_quantization(const Checkpoint& checkpoint, std::string_view quantization,
                         const std::string& tensor) {
  C10_THROW_ERROR(
      ValueError,
      c10::str(checkpoint.path().string(), " holds ", quantization, " weights (", tensor,
               "), which Flyweight does not read. Use an FP8, INT8, GGUF or 16-bit "
               "file of this model."));
}

}  // namespace flyweight
