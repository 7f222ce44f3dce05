#include "flyweight/adapters/binding.h"

#include <algorithm>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/io/naming/layer_index.h"
#include "flyweight/io/text.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

using Shape = std::vector<std::int64_t>;

constexpr std::string_view kNoSuchLayer = "the model has no such layer";

/// One layer of an adapter on one model: its patches, or why it does not apply.
struct LayerMatch {
  std::vector<BoundPatch> patches;
  std::map<std::string, std::int64_t> new_biases;
  std::string problem;
};

/// The shape of the site's weights stacked, or nullopt if they do not stack.
std::optional<Shape> joined_shape(const Site& site) {
  Shape shape = site.front().layer.weight->shape;
  if (shape.empty()) return shape;
  shape.front() = 0;
  for (const LayerRows& part : site) {
    if (column_count(part.layer.weight->shape) != column_count(shape)) return std::nullopt;
    shape.front() += part.rows;
  }
  return shape;
}

/// FLUX's control adapters widen its input layer without saying so, and ordinary ones are used on
/// models that are already wide. Anywhere else another width is another model.
std::optional<std::int64_t> trained_width(const AdapterLayer& layer, const Patch& patch,
                                          const ParameterInfo& weight) {
  if (layer.new_width) return layer.new_width;
  const bool is_input = ('.' + weight.name).ends_with(".img_in.weight") ||
                        ('.' + weight.name).ends_with(".x_embedder.weight");
  if (!is_input || !is_low_rank(patch) || weight.shape.size() != 2) return std::nullopt;
  return patch["down"].size(1);
}

std::optional<BoundPatch> bind_weight(const AdapterLayer& layer, const Patch& patch,
                                      const Site& site, Shape shape) {
  const ParameterInfo& weight = *site.front().layer.weight;
  BoundPatch bound{patch, {}, false, trained_width(layer, patch, weight), layer.strength};
  for (const LayerRows& part : site) {
    bound.pieces.push_back({part.layer.weight->name, part.first_row, part.rows});
  }
  if (bound.width && (shape.size() < 2 || *bound.width <= 0)) return std::nullopt;
  if (bound.width && std::exchange(shape[1], *bound.width) == *bound.width) bound.width.reset();

  // A live model knows which layers are transposed. For a file, the adapter's word must do.
  const bool transposed = weight.layer == LayerKind::kTransposedLinear ||
                          (layer.transposed && weight.layer != LayerKind::kLinear);
  if (transposed && shape.size() == 2 && !patch.algebra->follows_storage() &&
      patch.algebra->fits(patch, {shape[1], shape[0]})) {
    bound.transposed = true;
    return bound;
  }
  const bool fits =
      patch.algebra->fits(patch, shape) &&
      (weight.layer != LayerKind::kTransposedLinear || patch.algebra->follows_storage());
  return fits ? std::optional(bound) : std::nullopt;
}

void bind_bias(const AdapterLayer& layer, const Patch& patch, const Site& site, LayerMatch& match) {
  BoundPatch bound{patch, {}, false, std::nullopt, layer.strength};
  std::int64_t length = 0;
  for (const auto& [model_layer, first_row, rows] : site) {
    const ParameterInfo& weight = *model_layer.weight;
    const bool whole = rows == row_count(weight.shape);
    if (model_layer.bias != nullptr) {
      bound.pieces.push_back(
          {model_layer.bias->name, first_row, whole ? row_count(model_layer.bias->shape) : rows});
    } else if (patch.algebra->keeps_zero()) {
      return;
    } else if (weight.may_gain_bias) {
      const std::string name = without_suffix(weight.name, "weight").value() + "bias";
      match.new_biases[name] = row_count(weight.shape);
      bound.pieces.push_back({name, first_row, rows});
    } else {
      match.problem = "the layer cannot have a bias";
      return;
    }
    length += bound.pieces.back().rows;
  }
  const ParameterInfo* bias = site.front().layer.bias;
  const Shape shape = bias != nullptr && bias->shape.size() != 1 ? bias->shape : Shape{length};
  if (patch.algebra->fits(patch, shape)) {
    match.patches.push_back(std::move(bound));
  } else {
    match.problem =
        c10::str("the adapter has ", layer.shapes, ", and the bias is ", at::IntArrayRef(shape));
  }
}

LayerMatch match_layer(const AdapterLayer& layer, const LayerIndex& index) {
  const Site* found = nullptr;
  for (const std::string& candidate : layer.name.candidates) {
    if (found == nullptr) found = index.find(candidate);
  }
  if (found == nullptr) return {{}, {}, std::string(kNoSuchLayer)};
  Site site = *found;
  if (layer.rows) {
    const auto [first, count] = *layer.rows;
    if (site.size() != 1 || first < 0 || count <= 0 || count > site.front().rows - first) {
      return {{}, {}, "its range of rows lies outside the layer"};
    }
    site.front() = {site.front().layer, site.front().first_row + first, count};
  }
  const std::optional<Shape> shape = joined_shape(site);
  if (!shape) return {{}, {}, std::string(kNoSuchLayer)};

  LayerMatch match;
  for (const Patch& patch : layer.weight_patches) {
    if (std::optional<BoundPatch> bound = bind_weight(layer, patch, site, *shape)) {
      match.patches.push_back(std::move(*bound));
    } else {
      match.problem = c10::str("the adapter has ", layer.shapes, ", and the weight is ",
                               at::IntArrayRef(*shape));
    }
  }
  for (const Patch& patch : layer.bias_patches) bind_bias(layer, patch, site, match);
  return match;
}

/// The layers that an adapter addresses to one component.
struct Group {
  std::vector<const AdapterLayer*> layers;
  std::vector<std::vector<LayerMatch>> matches;  ///< [component][layer]
  std::optional<std::size_t> component;

  [[nodiscard]] std::ptrdiff_t fitting(std::size_t in) const {
    return std::ranges::count(matches[in], "", &LayerMatch::problem);
  }
};

bool is_meant(const std::string& addressed, const std::string& component) {
  const auto is_denoiser = [](const std::string& name) {
    return name.empty() || name == "transformer" || name == "unet";
  };
  if (component.empty())
    return !addressed.starts_with("text_encoder") && addressed != "transformer_2";
  return addressed == component || (is_denoiser(addressed) && is_denoiser(component));
}

/// Gives each group the component that it names; failing that, the only free one that it fits.
void route(std::map<std::string, Group>& groups, std::span<const Component> components,
           const std::string& origin, AdapterReport& report) {
  std::set<std::size_t> claimed;
  for (auto& [addressed, group] : groups) {
    for (std::size_t c = 0; c < components.size(); ++c) {
      if (!is_meant(addressed, components[c].name) || group.fitting(c) == 0) continue;
      group.component = c;
      if (!addressed.empty()) claimed.insert(c);
    }
  }
  std::map<std::size_t, std::string> fallbacks;
  for (auto& [addressed, group] : groups) {
    if (group.component) continue;
    const std::string part = addressed.empty() ? "layers" : addressed + " layers";
    for (std::size_t c = 0; c < components.size(); ++c) {
      if (claimed.contains(c) || group.fitting(c) == 0) continue;
      const std::string& name = components[c].name;
      TORCH_CHECK_VALUE(!group.component, origin, " is ambiguous: its ", part, " fit both ",
                        components[group.component.value_or(0)].name, " and ", name,
                        ". Add it to the one that you mean.");
      const auto [earlier, fresh] = fallbacks.emplace(c, part);
      TORCH_CHECK_VALUE(fresh, origin, " is ambiguous: both its ", earlier->second, " and its ",
                        part, " fit ", name.empty() ? "this model" : name,
                        ". Add it to the whole pipeline.");
      group.component = c;
      if (name.empty()) continue;
      // Trainers number T5 as they please, but two CLIPs can only be told apart by number.
      const bool by_path = addressed.empty() || group.layers.front()->name.candidates.back().find(
                                                    "block") != std::string::npos;
      (by_path ? report.notes : report.warnings)
          .push_back(c10::str("Its ", part, " went to ", name, "."));
    }
  }
}

/// Of a layer's reasons for not fitting each component, the one that says most.
const std::string& best_reason(const Group& group, std::size_t layer) {
  static const std::string taken = "it is for a component that the model lacks";
  if (group.component) return group.matches[*group.component][layer].problem;
  for (const std::vector<LayerMatch>& matches : group.matches) {
    if (matches[layer].problem != kNoSuchLayer)
      return matches[layer].problem.empty() ? taken : matches[layer].problem;
  }
  return group.matches.front()[layer].problem;
}

}  // namespace

BoundAdapter bind_adapter(const Adapter& adapter, std::span<const ParameterInfo> parameters,
                          std::span<const Component> components, Matching matching) {
  TORCH_CHECK_VALUE(!components.empty(), "There is no model for ", adapter.origin, " to adapt.");
  std::vector<LayerIndex> indexes;
  for (const Component& component : components) indexes.emplace_back(parameters, component.prefix);
  std::map<std::string, Group> groups;
  for (const AdapterLayer& layer : adapter.layers) {
    Group& group = groups[layer.name.component];
    group.layers.push_back(&layer);
    group.matches.resize(indexes.size());
    for (std::size_t c = 0; c < indexes.size(); ++c)
      group.matches[c].push_back(match_layer(layer, indexes[c]));
  }

  BoundAdapter bound{{}, {}, AdapterReport(adapter)};
  AdapterReport& report = bound.report;
  route(groups, components, adapter.origin, report);
  for (auto& [addressed, group] : groups) {
    for (std::size_t i = 0; i < group.layers.size(); ++i) {
      if (const std::string& reason = best_reason(group, i); !reason.empty()) {
        std::ranges::copy(group.layers[i]->keys, std::back_inserter(report.skipped[reason]));
        continue;
      }
      LayerMatch& match = group.matches[group.component.value()][i];
      report.add(*group.layers[i]);
      bound.new_biases.merge(match.new_biases);
      for (BoundPatch& patch : match.patches) {
        for (const ParameterRows& piece : patch.pieces) report.parameters.insert(piece.parameter);
        if (patch.width)
          report.notes.push_back(c10::str("It was trained with ", *patch.width, " inputs to ",
                                          patch.pieces.front().parameter,
                                          ". A narrower layer is widened, at any strength."));
        bound.patches.push_back(std::move(patch));
      }
    }
  }

  if (matching != Matching::kSurvey && bound.patches.empty()) {
    std::vector<std::string> models;
    for (const LayerIndex& index : indexes) {
      if (index.architecture().architecture != nullptr)
        models.push_back(index.architecture().describe());
    }
    C10_THROW_ERROR(ValueError,
                    c10::str(adapter.origin, " matches nothing in this model. It seems to be for ",
                             adapter.architecture().describe(),
                             models.empty() ? "" : ", and the model is " + some_of(models), ".",
                             report.problems()));
  }
  TORCH_CHECK_VALUE(matching != Matching::kAll || report.problems().empty(), adapter.origin,
                    " does not apply in full:", report.problems());
  return bound;
}

}  // namespace flyweight
