#include "flyweight/io/naming/layer_index.h"

#include <array>

#include "flyweight/io/text.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// Levels that some libraries put around a model, dotted and flattened.
constexpr std::array<std::string_view, 3> kOptionalLevels{"base_model.model.", "text_model.",
                                                          "text_model_"};

std::string without_wrappers(std::string name) {
  for (const std::string_view level : kOptionalLevels) {
    name = without_prefix(name, level).value_or(name);
  }
  return without_suffix(name, ".base_layer").value_or(name);
}

Site with_swapped_halves(const LayerRows& whole) {
  const std::int64_t half = whole.rows / 2;
  return {{whole.layer, half, whole.rows - half}, {whole.layer, 0, half}};
}

}  // namespace

std::pair<std::string, bool> split_parameter_name(const std::string& name) {
  if (name == "weight" || name == "bias") return {"", name == "bias"};
  if (name.ends_with("_proj_weight")) return {*without_suffix(name, "_weight"), false};
  if (name.ends_with("_proj_bias")) return {*without_suffix(name, "_bias"), true};
  if (name.ends_with("norm.scale")) return {*without_suffix(name, ".scale"), false};
  if (const auto layer = without_suffix(name, ".bias")) return {*layer, true};
  return {without_suffix(name, ".weight").value_or(name), false};
}

LayerIndex::LayerIndex(std::span<const ParameterInfo> parameters, const std::string& prefix) {
  std::map<std::string, Layer> layers;
  for (const ParameterInfo& parameter : parameters) {
    const std::optional<std::string> name = without_prefix(parameter.name, prefix);
    if (!name || !parameter.floating) continue;
    const auto [layer, is_bias] = split_parameter_name(*name);
    Layer& entry = layers[without_wrappers(layer)];
    (is_bias ? entry.bias : entry.weight) = &parameter;
  }
  LayerNames names;
  for (const auto& [name, layer] : layers) {
    if (layer.weight == nullptr) continue;
    names.insert(name);
    sites_[name] = {{layer, 0, row_count(layer.weight->shape)}};
  }
  architecture_ = recognise_architecture(names);
  if (architecture_.architecture != nullptr && architecture_.architecture->table != nullptr) {
    add_other_naming(architecture_.architecture->table(names));
  }
  for (const auto& [name, site] : sites_) dotted_names_[flatten_name(name)].push_back(name);
}

void LayerIndex::add_other_naming(const std::vector<Correspondence>& table) {
  for (const auto& [original, parts, swapped_halves] : table) {
    if (const auto found = sites_.find(original); found != sites_.end()) {
      const LayerRows whole = found->second.front();
      const std::int64_t square = column_count(whole.layer.weight->shape);
      if (square * (std::ssize(parts) - 1) >= whole.rows) continue;
      for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
        const std::int64_t rows = i + 1 < std::ssize(parts) ? square : whole.rows - i * square;
        sites_.emplace(parts[i], swapped_halves ? with_swapped_halves(whole)
                                                : Site{{whole.layer, i * square, rows}});
      }
      continue;
    }
    Site joined;
    for (const std::string& part : parts) {
      const auto found = sites_.find(part);
      if (found != sites_.end()) joined.push_back(found->second.front());
    }
    if (joined.size() != parts.size()) continue;
    sites_.emplace(original, swapped_halves ? with_swapped_halves(joined.front()) : joined);
  }
}

const Site* LayerIndex::find(const std::string& name) const {
  const std::string bare = without_wrappers(name);
  if (const auto found = sites_.find(bare); found != sites_.end()) return &found->second;
  const auto found = dotted_names_.find(flatten_name(bare));
  if (found == dotted_names_.end()) return nullptr;
  TORCH_CHECK_VALUE(found->second.size() == 1, "The name ", name, " could mean any of the layers ",
                    some_of(found->second), ". Give it with dots.");
  return &sites_.at(found->second.front());
}

}  // namespace flyweight
