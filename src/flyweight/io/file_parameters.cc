#include "flyweight/io/file_parameters.h"

#include <algorithm>
#include <array>

#include "flyweight/io/naming/components.h"
#include "flyweight/io/naming/layer_index.h"
#include "flyweight/io/text.h"
#include "flyweight/io/weight_writer.h"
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

std::set<std::string> quantizable_layers(std::span<const ParameterInfo> parameters) {
  const std::vector<std::optional<std::string>> reasons = reasons_to_keep(parameters, {});
  std::set<std::string> names;
  for (const Component& component : components_of_file(parameters)) {
    const Recognition recognition = LayerIndex(parameters, component.prefix).architecture();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const ParameterInfo& parameter = parameters[i];
      const std::optional<std::string> name = without_prefix(parameter.name, component.prefix);
      const bool is_linear =
          parameter.layer == LayerKind::kOther || parameter.layer == LayerKind::kTransposedLinear;
      const bool is_empty = c10::multiply_integers(parameter.shape) == 0;
      if (name && is_linear && !is_empty && !reasons[i] && component.name != "vae" &&
          !recognition.is_sensitive(*name)) {
        names.insert(parameter.name);
      }
    }
  }
  return names;
}

Quantization choose_storage(const Weight& form, std::optional<Format> format, bool kept,
                            bool quantizable) {
  const FormatTraits& own = traits(form.format());
  if (format && !kept && !traits(*format).quantized()) return Quantization(*format);
  if (format && quantizable) {
    const bool is_plain_fp8 = form.format() == format && form.scaling() == Scaling::kNone;
    return is_plain_fp8 ? writable_storage(form) : Quantization(*format);
  }
  // Without a format, a linear layer stays small even if its own form cannot be written.
  if (quantizable && own.quantized()) return writable_storage(form);
  if (own.has_blocks()) return Quantization(Format::kF16);
  // ComfyUI has no place for a wide format's scale, and reads only one scale with FP8.
  const bool is_fp8 = own.default_scaling == Scaling::kTensor;
  const bool is_foreign = own.quantized()
                              ? form.scaling() == Scaling::kTile ||
                                    (format && is_fp8 && form.scaling() == Scaling::kRow)
                              : form.scaling() != Scaling::kNone;
  return is_foreign ? Quantization(Format::kF32) : writable_storage(form);
}

}  // namespace

std::vector<ParameterInfo> parameters_of(const WeightFile& file) {
  const bool transposed_blocks = has_transposed_blocks(file);
  std::vector<ParameterInfo> parameters;
  for (const auto& [name, entry] : file.entries()) {
    ParameterInfo parameter{name, file.shape(name)};
    parameter.layer = judge_kind(parameter, transposed_blocks);
    parameter.floating = entry.form.has_value();
    parameter.may_gain_bias = parameter.is_layer_weight() && parameter.shape.size() >= 2 &&
                              parameter.layer != LayerKind::kEmbedding;
    parameter.identity = std::ssize(parameters);
    parameters.push_back(std::move(parameter));
  }
  return parameters;
}

std::map<std::string, Weight> plan_storage(const WeightFile& file,
                                           std::span<const ParameterInfo> parameters,
                                           const StorageRequest& request) {
  const std::set<std::string> quantizable = quantizable_layers(parameters);
  std::map<std::string, Weight> forms;
  for (const ParameterInfo& parameter : parameters) {
    const std::optional<Weight>& form = file.entries().at(parameter.name).form;
    if (!form) continue;
    const bool kept = std::ranges::any_of(request.keep, [&](const std::string& part) {
      return parameter.name.find(part) != std::string::npos;
    });
    const Quantization storage =
        choose_storage(*form, request.format, kept, !kept && quantizable.contains(parameter.name));
    Weight planned = outline(form->layout().as(storage.format), storage.scaling);
    if (!is_storable(parameter.name, planned))
      planned = outline(form->layout().as(Format::kF32), Scaling::kNone);
    forms.emplace(parameter.name, std::move(planned));
  }
  return forms;
}

}  // namespace flyweight
