#include <iostream>

#include "cli/commands.h"
#include "flyweight/adapters/binding.h"
#include "flyweight/io/file_parameters.h"
#include "flyweight/io/json.h"
#include "flyweight/io/naming/layer_index.h"
#include "flyweight/io/text.h"

namespace flyweight::cli {
namespace {

/// The same facts for people and for programs.
struct Description {
  std::string text;
  Json json;
};

std::string storage_text(const WeightFile& file, const std::string& name) {
  const std::optional<Weight>& form = file.entries().at(name).form;
  if (!form) return lower_case(file.record(name).type_name);
  std::string format(traits(form->format()).name);
  if (form->scaling() == Scaling::kNone) return format;
  return format + ", scaled per " + std::string(scaling_name(form->scaling()));
}

std::string layout_of(const WeightFile& file) {
  if (file.checkpoint().is_gguf()) return "GGUF";
  bool has_8_bit = false;
  for (const auto& [name, entry] : file.entries()) {
    if (entry.codes != name) return "ai-toolkit (convrot8)";
    if (entry.scale.ends_with("scale_weight")) return "legacy scaled (scale_weight)";
    if (!entry.scale.empty()) return "ComfyUI (weight_scale)";
    if (!entry.form) continue;
    if (traits(entry.form->format()).has_blocks()) return "GGUF blocks in safetensors";
    has_8_bit = has_8_bit || traits(entry.form->format()).quantized();
  }
  return has_8_bit ? "plain FP8" : "unquantized";
}

Description describe_checkpoint(const WeightFile& file) {
  const std::vector<ParameterInfo> parameters = parameters_of(file);
  Description result{"checkpoint", {{"kind", "checkpoint"}, {"layout", layout_of(file)}}};
  for (const Component& component : components_of_file(parameters)) {
    const std::string architecture =
        LayerIndex(parameters, component.prefix).architecture().describe();
    result.json["components"].push_back(
        {{"prefix", component.prefix}, {"architecture", architecture}});
    result.text += "\n  architecture: " + architecture +
                   (component.prefix.empty() ? "" : ", under " + component.prefix);
  }
  result.text += "\n  layout: " + layout_of(file);

  struct Totals {
    std::int64_t tensors = 0, values = 0, bytes = 0;
  };
  std::map<std::string, Totals> formats;
  for (const ParameterInfo& parameter : parameters) {
    Totals& totals = formats[storage_text(file, parameter.name)];
    ++totals.tensors;
    totals.values += c10::multiply_integers(parameter.shape);
    totals.bytes += file.record(parameter.name).bytes;
  }
  result.json["formats"] = Json::object();
  for (const auto& [format, totals] : formats) {
    result.json["formats"][format] = {
        {"tensors", totals.tensors}, {"values", totals.values}, {"bytes", totals.bytes}};
    result.text +=
        c10::str("\n  ", format, ": ", totals.tensors, " tensors, ", size_text(totals.bytes));
  }
  return result;
}

AdapterReport report_on(const Adapter& adapter, const std::string& against) {
  if (against.empty()) {
    AdapterReport report(adapter);
    for (const AdapterLayer& layer : adapter.layers) report.add(layer);
    return report;
  }
  const std::vector<ParameterInfo> parameters = parameters_of(WeightFile(against));
  return bind_adapter(adapter, parameters, components_of_file(parameters), Matching::kSurvey)
      .report;
}

Description describe_adapter(const InspectArguments& arguments) {
  ReadOptions options;
  options.shapes_only = true;
  const Adapter adapter = read_adapter(arguments.file, options);
  const AdapterReport report = report_on(adapter, arguments.against);
  const std::string architecture = adapter.architecture().describe();
  Description result{"adapter for " + architecture + "\n  " + report.text(),
                     {{"kind", "adapter"},
                      {"architecture", architecture},
                      {"dialects", report.dialects},
                      {"algebras", report.algebras},
                      {"ranks", report.ranks},
                      {"scales", report.scales},
                      {"applied", report.applied},
                      {"skipped", report.skipped},
                      {"notes", report.notes},
                      {"warnings", report.warnings}}};
  if (!arguments.against.empty()) result.json["parameters"] = report.parameters;
  return result;
}

}  // namespace

void run_inspect(const InspectArguments& arguments) {
  const WeightFile file(arguments.file);
  std::vector<std::string> keys;
  for (const auto& [name, entry] : file.entries()) keys.push_back(name);
  const bool is_adapter = names_an_adapter(keys);
  TORCH_CHECK_VALUE(is_adapter || arguments.against.empty(), arguments.file,
                    " is a checkpoint, and --against is for adapters.");
  Description description = is_adapter ? describe_adapter(arguments) : describe_checkpoint(file);
  if (arguments.json) {
    description.json["metadata"] = file.checkpoint().metadata();
    std::cout << description.json.dump(2, ' ', /*ensure_ascii=*/true,
                                       Json::error_handler_t::replace)
              << '\n';
  } else {
    std::cout << printable(arguments.file + ": " + description.text) << '\n';
  }
}

}  // namespace flyweight::cli
