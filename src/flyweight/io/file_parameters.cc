#include "flyweight/io/file_parameters.h"

#include <algorithm>
#include <array>

#include "flyweight/io/naming/layer_index.h"
#include "flyweight/quant/policy.h"

namespace flyweight {
namespace {

/// GPT-2 stores its blocks' matrices as [in, out]. Other models with its names do not.
bool has_transposed_blocks(const WeightFile& file) {
  return std::ranges::any_of(file.checkpoint().records(), [](const auto& entry) {
    const std::vector<std::int64_t>& shape = entry.second.shape;
    return entry.first.ends_with(".c_attn.weight") && shape.size() == 2 && shape[1] == 3 * shape[0];
  });
}

LayerKind judge_kind(const ParameterInfo& parameter, bool transposed_blocks) {
  constexpr std::array<std::string_view, 8> kTableEndings{"embed_tokens",
                                                          "shared",
                                                          "_embedding",
                                                          "_embeddings",
                                                          "wte",
                                                          "wpe",
                                                          "relative_attention_bias",
                                                          "_emb"};
  if (parameter.name.ends_with("text_projection"))
    return LayerKind::kTransposedLinear;  // OpenCLIP's
  if (!parameter.is_layer_weight()) return LayerKind::kOther;
  if (parameter.shape.size() < 2) return LayerKind::kNorm;
  if (parameter.shape.size() > 2) return LayerKind::kConvolution;
  const std::string layer = split_parameter_name(parameter.name).first;
  const auto ends = [&](std::string_view ending) { return layer.ends_with(ending); };
  if (transposed_blocks && (ends(".c_attn") || ends(".c_proj") || ends(".c_fc")))
    return LayerKind::kTransposedLinear;
  // Any other matrix may also be stored transposed, which only an adapter's config tells.
  return std::ranges::any_of(kTableEndings, ends) ? LayerKind::kEmbedding : LayerKind::kOther;
}

}  // namespace

std::vector<ParameterInfo> parameters_of(const WeightFile& file) {
  const bool transposed_blocks = has_transposed_blocks(file);
  std::vector<ParameterInfo> parameters;
  for (const auto& [name, entry] : file.entries()) {
    ParameterInfo parameter{name, file.record(name).shape};
    parameter.layer = judge_kind(parameter, transposed_blocks);
    parameter.floating = file.storage(name).has_value();
    parameter.may_gain_bias = parameter.is_layer_weight() && parameter.shape.size() >= 2 &&
                              parameter.layer != LayerKind::kEmbedding;
    parameter.identity = std::ssize(parameters);
    parameters.push_back(std::move(parameter));
  }
  return parameters;
}

std::map<std::string, Quantization> plan_storage(const WeightFile& file,
                                                 std::span<const ParameterInfo> parameters,
                                                 std::optional<Format> format) {
  const std::vector<std::string> keep{"vae.", "first_stage_model."};
  const std::vector<std::optional<std::string>> reasons = reasons_to_keep(parameters, keep);
  std::map<std::string, Quantization> plan;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const ParameterInfo& parameter = parameters[i];
    std::optional<Quantization> storage = file.storage(parameter.name);
    if (!storage) continue;
    if (!traits(storage->format).quantized() && !file.entries().at(parameter.name).scale.empty()) {
      storage = Quantization(Format::kF32);  // the layout has no place for a wide type's scale
    }
    const bool is_linear = !reasons[i] && (parameter.layer == LayerKind::kOther ||
                                           parameter.layer == LayerKind::kTransposedLinear);
    if (format && !traits(*format).quantized()) storage = Quantization(*format);
    if (format && is_linear && storage->format != format) storage = Quantization(*format);
    plan.emplace(parameter.name, *storage);
  }
  return plan;
}

}  // namespace flyweight
