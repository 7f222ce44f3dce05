#include "flyweight/quant/policy.h"

#include <c10/util/accumulate.h>

#include <unordered_map>

namespace flyweight {
namespace {

/// Position and relative-bias tables fall below this; vocabularies lie far above.
constexpr std::int64_t kSmallTableValues = 1 << 16;

std::optional<std::string> own_reason(const ParameterInfo& parameter,
                                      std::span<const std::string> keep) {
  const auto contains = [&](std::string_view part) {
    return parameter.name.find(part) != std::string::npos;
  };
  if (!parameter.floating) return "not floating point";
  if (parameter.layer == LayerKind::kNorm) return "norm";
  if (parameter.shape.size() < 2) return "bias or vector";
  if (!parameter.is_layer_weight()) return "bare parameter";
  for (const std::string& part : keep) {
    if (contains(part)) return "matches '" + part + "'";
  }
  if (parameter.kept_by_class) return "its class of layer is kept";
  if (parameter.pinned_to_f32) return "the model keeps it in f32";
  if (contains("lora_")) return "adapter factor";
  if (parameter.layer == LayerKind::kEmbedding &&
      c10::multiply_integers(parameter.shape) < kSmallTableValues) {
    return "small table";
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::optional<std::string>> reasons_to_keep(std::span<const ParameterInfo> parameters,
                                                        std::span<const std::string> keep) {
  std::vector<std::optional<std::string>> reasons;
  std::unordered_map<std::int64_t, std::string> kept_names;
  for (const ParameterInfo& parameter : parameters) {
    reasons.push_back(own_reason(parameter, keep));
    if (reasons.back()) kept_names.emplace(parameter.identity, parameter.name);
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto partner = kept_names.find(parameters[i].identity);
    if (!reasons[i] && partner != kept_names.end()) reasons[i] = "tied to " + partner->second;
  }
  return reasons;
}

}  // namespace flyweight
