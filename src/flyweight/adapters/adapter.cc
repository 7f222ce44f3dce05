#include "flyweight/adapters/adapter.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "flyweight/adapters/peft_config.h"
#include "flyweight/io/json.h"
#include "flyweight/io/text.h"
#include "flyweight/io/weight_file.h"

namespace flyweight {
namespace {

namespace fs = std::filesystem;

/// An adapter's tensors and settings, wherever they came from.
struct Source {
  std::vector<std::string> keys;
  std::function<at::Tensor(const std::string&)> tensor;
  std::map<std::string, PeftConfig> configs;  ///< by component as written; "" serves them all
  bool split_qkv = false;
};

/// Keys by role, by layer.
using KeyGroups = std::map<std::string, std::map<std::string, std::string>>;

KeyGroups group_keys(const Source& source, const ReadOptions& options, Adapter& adapter) {
  KeyGroups groups;
  std::map<std::tuple<std::string, std::string, std::string>, std::string> meanings;
  for (const std::string& key : source.keys) {
    const std::optional<std::string> name = options.convert_key ? options.convert_key(key) : key;
    const std::optional<KeyParts> parts = name ? split_key(*name) : std::nullopt;
    if (!name) {
      adapter.skipped["dropped by the key converter"].push_back(key);
    } else if (name->starts_with("bundle_emb.")) {
      adapter.skipped["token embeddings, which change no weight"].push_back(key);
    } else if (!parts) {
      adapter.skipped["unknown suffix"].push_back(key);
    } else {
      groups[parts->layer].emplace(parts->role, key);
      const LayerName layer = parse_layer_name(parts->layer);
      const std::string component = layer.component.empty() ? "transformer" : layer.component;
      const auto [earlier, fresh] =
          meanings.emplace(std::tuple(component, layer.candidates.back(), parts->role), key);
      TORCH_CHECK_VALUE(fresh, adapter.origin, " is ambiguous: ", earlier->second, " and ", key,
                        " mean the same tensor. Keep one adapter to a file.");
    }
  }
  return groups;
}

double scalar_of(const at::Tensor& tensor, const char* role) {
  TORCH_CHECK_VALUE(tensor.numel() == 1, role, " has the shape ", tensor.sizes(),
                    " and is not one number");
  return tensor.item<double>();
}

std::int64_t count_of(const at::Tensor& tensor, const char* role) {
  const double count = scalar_of(tensor, role);
  TORCH_CHECK_VALUE(std::abs(count) <= INT32_MAX, role, " holds the impossible size ", count);
  return static_cast<std::int64_t>(count);
}

/// Takes the tensors that say where and how strongly a layer's patches act.
void take_settings(LayerTensors& tensors, AdapterLayer& layer) {
  if (tensors.has_all({"alpha"})) tensors.alpha = scalar_of(tensors.take("alpha"), "alpha");
  if (tensors.has_all({"patch_strength"})) {
    layer.strength = scalar_of(tensors.take("patch_strength"), "the strength");
  }
  if (const at::Tensor shape = tensors.take("new_shape"); shape.defined()) {
    TORCH_CHECK_VALUE(shape.dim() == 1 && shape.numel() >= 2, "reshape_weight is not a shape");
    layer.new_width = count_of(shape[1], "reshape_weight");
  }
  if (const at::Tensor rows = tensors.take("patch_rows"); rows.defined()) {
    TORCH_CHECK_VALUE(rows.sizes().equals({2}), "patch_rows is not a first row and a count");
    layer.rows = {count_of(rows[0], "patch_rows"), count_of(rows[1], "patch_rows")};
  }
}

void apply_file_settings(const Source& source, const LayerName& name, LayerTensors& tensors) {
  const std::string component = without_suffix(name.prefix, ".").value_or("");
  auto config = source.configs.find(component);
  if (config == source.configs.end()) config = source.configs.find("");
  // Patterns are for the path in the trainer's model, which has lost one prefix at most.
  if (config != source.configs.end()) {
    config->second.configure(name.candidates[name.prefix.empty() ? 0 : 1], tensors);
  }
  // kohya's split_qkv saves separate pairs as one of the summed rank, and leaves alpha alone.
  if (source.split_qkv && name.candidates.back().ends_with("qkv")) tensors.scale_factor = 3;
  if (source.split_qkv && name.candidates.back().ends_with("linear1")) tensors.scale_factor = 4;
}

/// Adds one layer to the adapter's layers, or all its keys to the skipped ones.
void read_layer(const Source& source, const std::string& name,
                const std::map<std::string, std::string>& keys, Adapter& adapter) {
  AdapterLayer layer;
  layer.name = parse_layer_name(name);
  LayerTensors tensors;
  for (const auto& [role, key] : keys) {
    const at::Tensor tensor = source.tensor(key);
    tensors.tensors[role] = tensor;
    layer.keys.push_back(key);
    if (tensor.dim() > 0)
      layer.shapes += c10::str(layer.shapes.empty() ? "" : ", ", role, " ", tensor.sizes());
  }
  apply_file_settings(source, layer.name, tensors);
  std::string problem;
  try {
    take_settings(tensors, layer);
    for (const Algebra* algebra : algebras()) algebra->read(tensors);
  } catch (const c10::ValueError& error) {
    problem = error.msg();
  }
  layer.weight_patches = std::move(tensors.weight_patches);
  layer.bias_patches = std::move(tensors.bias_patches);
  layer.transposed = tensors.transposed;
  // Part of a layer's patch is worse than none of it.
  if (problem.empty() &&
      (!tensors.tensors.empty() || (layer.weight_patches.empty() && layer.bias_patches.empty()))) {
    problem = "the layer's set of tensors is incomplete or of an unknown kind";
  }
  if (problem.empty()) {
    adapter.layers.push_back(std::move(layer));
  } else {
    std::ranges::copy(layer.keys, std::back_inserter(adapter.skipped[problem]));
  }
}

void read_source(const Source& source, const ReadOptions& options, Adapter& adapter) {
  const KeyGroups groups = group_keys(source, options, adapter);
  std::int64_t done = 0;
  for (const auto& [name, keys] : groups) {
    read_layer(source, name, keys, adapter);
    if (options.progress) options.progress(++done, std::ssize(groups));
  }
  for (const auto& [component, config] : source.configs) {
    if (config.base_changing_init.empty()) continue;
    adapter.warnings.push_back(
        "It was trained with " + config.base_changing_init +
        ", which alters the base weights. It is right only on that altered base.");
  }
  if (source.split_qkv) {
    adapter.notes.emplace_back(
        "It was trained with split_qkv and is applied as trained. ComfyUI and diffusers make its "
        "attention layers 3 to 4 times weaker, so a strength tuned there may be too high.");
  }
}

at::Tensor checked(const at::Tensor& tensor, const std::string& key, const std::string& origin) {
  TORCH_CHECK_VALUE(!tensor.is_complex() && !tensor.is_meta(), "In ", origin, ", ", key,
                    " holds no real numbers.");
  if (!tensor.is_floating_point()) return tensor.to(at::kFloat);
  at::Tensor values = tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
  TORCH_CHECK_VALUE(is_finite(Weight(values.reshape({1, values.numel()}))), "In ", origin, ", ",
                    key, " holds NaN or infinity. Its training probably diverged.");
  return values;
}

void read_file_settings(const Checkpoint& checkpoint, Source& source) {
  const std::string origin = checkpoint.path().string();
  const Metadata& metadata = checkpoint.metadata();
  const fs::path config = checkpoint.path().parent_path() / "adapter_config.json";
  const bool peft_keys = std::ranges::any_of(
      source.keys, [](const std::string& key) { return key.starts_with("base_model.model."); });
  if (const auto text = metadata.find("lora_adapter_metadata"); text != metadata.end()) {
    source.configs = parse_adapter_metadata(text->second, "The adapter metadata of " + origin);
  } else if (checkpoint.path().stem() == "adapter_model" && (peft_keys || fs::exists(config))) {
    // PEFT's file holds no alpha, so without its config the scale would be a guess.
    source.configs[""] = parse_peft_config(read_small_file(config), config.string());
  }
  if (const auto text = metadata.find("ss_network_args"); text != metadata.end()) {
    require_within_limits(text->second, "The training metadata of " + origin);
    const Json arguments = Json::parse(text->second, nullptr, /*allow_exceptions=*/false);
    const auto flag = arguments.find("split_qkv");
    source.split_qkv = flag != arguments.end() &&
                       (*flag == true || (flag->is_string() && lower_case(*flag) == "true"));
  }
}

void refuse_checkpoint(const std::vector<std::string>& keys, const ReadOptions& options,
                       const std::string& origin) {
  TORCH_CHECK_VALUE(options.convert_key || names_an_adapter(keys), origin,
                    " is not an adapter: none of its ", keys.size(),
                    " tensors belongs to a LoRA or its kin",
                    keys.empty() ? "" : " (" + some_of(keys) + ")", ".");
}

}  // namespace

Recognition Adapter::architecture() const {
  LayerNames names;
  for (const AdapterLayer& layer : layers) names.insert(layer.name.candidates.back());
  return recognise_architecture(names);
}

bool names_an_adapter(const std::vector<std::string>& keys) {
  // Models have layers called `up` and `down`, and parameters called `alpha` or `magnitude`.
  const std::set<std::string> ordinary{"weight", "bias", "alpha", "magnitude", "rescale"};
  return std::ranges::any_of(keys, [&](const std::string& key) {
    const std::optional<KeyParts> parts = split_key(key);
    const bool bare_pair = key.ends_with(".up.weight") || key.ends_with(".down.weight");
    return parts && !ordinary.contains(parts->role) &&
           (!bare_pair || key.find("lora") != std::string::npos);
  });
}

Adapter read_adapter(const fs::path& path, const ReadOptions& options) {
  constexpr std::int64_t kSettingBytes = 64;
  const WeightFile file(path);
  Adapter adapter;
  adapter.origin = path.string();
  Source source;
  for (const auto& [key, entry] : file.entries()) source.keys.push_back(key);
  refuse_checkpoint(source.keys, options, adapter.origin);
  read_file_settings(file.checkpoint(), source);
  const auto prepare = [&](const std::string& key, const at::Tensor& stored) {
    const auto entry = file.entries().find(key);
    const bool coded = entry != file.entries().end() && entry->second.form &&
                       !entry->second.form->is_plain(stored.scalar_type());
    return checked(coded ? file.weight(key).decode(at::kFloat) : stored, key, adapter.origin);
  };
  // Read, not mapped: trainers overwrite these files in place.
  std::map<std::string, at::Tensor> tensors;
  if (!options.shapes_only) tensors = file.checkpoint().read_all(prepare);
  source.tensor = [&](const std::string& key) {
    TORCH_CHECK_VALUE(file.entries().at(key).codes == key, adapter.origin,
                      " is a quantized checkpoint, not an adapter.");
    if (!options.shapes_only) return tensors.at(key);
    return file.record(key).bytes > kSettingBytes ? at::zeros({}).expand(file.shape(key))
                                                  : prepare(key, file.checkpoint().read(key));
  };
  read_source(source, options, adapter);
  return adapter;
}

Adapter read_adapter(const std::vector<std::map<std::string, at::Tensor>>& tensor_sets,
                     const ReadOptions& options) {
  Adapter adapter;
  adapter.origin = "The adapter";
  for (const auto& tensors : tensor_sets) {
    Source source;
    for (const auto& [key, tensor] : tensors) source.keys.push_back(key);
    refuse_checkpoint(source.keys, options, adapter.origin);
    source.tensor = [&](const std::string& key) {
      return checked(tensors.at(key).detach().clone(), key, "the adapter");
    };
    read_source(source, options, adapter);
  }
  return adapter;
}

}  // namespace flyweight
