#include <algorithm>
#include <iostream>

#include "cli/commands.h"
#include "flyweight/io/file_parameters.h"
#include "flyweight/io/folders.h"
#include "flyweight/io/naming/components.h"
#include "flyweight/io/text.h"
#include "flyweight/memory/inventory.h"
#include "flyweight/memory/size.h"

namespace flyweight::cli {
namespace {

namespace fs = std::filesystem;

/// Sorts names into the order in which their layers run, as far as names tell: by number, with
/// FLUX's single blocks and a UNet's middle after the blocks that come before them.
std::string running_order(std::string name) {
  for (const auto& [part, rank] : {std::pair{"single_", "~"}, {"mid_block", "down_blocks~"}}) {
    if (const std::size_t found = name.find(part); found != std::string::npos)
      name.insert(found, rank);
  }
  std::string key;
  for (std::size_t i = 0; i < name.size();) {
    const std::size_t digits = std::min(name.find_first_not_of("0123456789", i), name.size()) - i;
    if (digits > 0) key += static_cast<char>('0' + std::min<std::size_t>(digits, 9));
    key += name.substr(i, std::max<std::size_t>(digits, 1));
    i += std::max<std::size_t>(digits, 1);
  }
  return key;
}

void add_checkpoint(const fs::path& path, const std::string& folder_component,
                    std::optional<Format> format, std::vector<ModelTensor>& tensors) {
  const WeightFile file(path);
  std::vector<ParameterInfo> parameters = parameters_of(file);
  std::ranges::sort(parameters, {}, [](const ParameterInfo& p) { return running_order(p.name); });
  const std::vector<Component> components = components_of_file(parameters);
  const std::map<std::string, Weight> forms = plan_storage(file, parameters, {format});
  for (const ParameterInfo& parameter : parameters) {
    ModelTensor tensor{parameter.name, folder_component, parameter.layer, nullptr};
    for (const Component& component : components) {
      const auto rest = without_prefix(parameter.name, component.prefix);
      if (!rest) continue;
      tensor.name = *rest;
      if (folder_component.empty() && components.size() > 1) tensor.component = component.name;
    }
    if (!tensor.component.empty()) tensor.name = tensor.component + '.' + tensor.name;
    if (parameter.floating) {
      const LazyWeight::Pointer weight = file.lazy_weight(parameter.name);
      const Weight& form = forms.at(parameter.name);
      tensor.weight = make_live(
          format ? weight->quantized(Quantization(form.format(), form.scaling())) : weight);
    } else {
      tensor.plain_bytes = file.record(parameter.name).bytes;
    }
    tensors.push_back(std::move(tensor));
  }
}

std::vector<ModelTensor> tensors_of(const fs::path& model, std::optional<Format> format) {
  std::vector<ModelTensor> tensors;
  for (const fs::path& path : models_in(model)) {
    add_checkpoint(path, path == model ? "" : path.filename().string(), format, tensors);
  }
  return tensors;
}

Budgets parse_budgets(const PlanArguments& arguments) {
  std::vector<std::string> devices = arguments.devices;
  for (std::string& device : devices) device = parse_device(device).str();
  std::vector<std::int64_t> vram(arguments.vram.size());
  std::ranges::transform(arguments.vram, vram.begin(), parse_size);
  if (devices.empty()) devices = {vram.empty() ? "cpu" : "cuda:0"};
  Budgets budgets;
  budgets.devices = device_budgets(devices, vram);
  if (vram.empty() && !std::ranges::all_of(budgets.devices, &DeviceBudget::is_cpu)) {
    throw UsageError("give --vram for the GPUs that --device names.");
  }
  budgets.ram_bytes = arguments.ram ? parse_size(*arguments.ram) : available_ram_bytes();
  if (arguments.reserve) budgets.reserve_bytes = parse_size(*arguments.reserve);
  if (arguments.other_models) budgets.other_models_bytes = parse_size(*arguments.other_models);
  return budgets;
}

}  // namespace

c10::Device parse_device(const std::string& text) {
  try {
    const at::Device device(lower_case(text));
    return device.is_cpu() || device.has_index() ? device : at::Device(device.type(), 0);
  } catch (const c10::Error&) {
    throw UsageError("'" + text + "' is not a device. Write one such as cpu or cuda:0.");
  }
}

void run_plan(const PlanArguments& arguments) {
  const Budgets budgets = as_usage([&] { return parse_budgets(arguments); });
  const std::optional<Format> format = as_usage([&] {
    return arguments.quantize ? std::optional(parse_format(*arguments.quantize)) : std::nullopt;
  });
  const Plan plan = make_plan(take_inventory(tensors_of(arguments.model, format)).blocks, budgets);
  std::cout << (arguments.json ? plan.json() : printable(plan.text())) << '\n';
}

}  // namespace flyweight::cli
