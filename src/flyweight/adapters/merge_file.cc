#include "flyweight/adapters/merge_file.h"

#include <ATen/ops/zeros.h>

#include "flyweight/io/file_parameters.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

/// A checkpoint and a stack of adapters bound to it, which opens only the tensors asked for.
class AdaptedFile {
 public:
  explicit AdaptedFile(const WeightFile& file) : file_(file) {}

  void add(BoundAdapter bound, double strength) {
    const auto shared_strength = std::make_shared<Strength>(strength);
    new_biases_.merge(bound.new_biases);
    repeat_on_tied_tables(bound.patches);
    for (BoundPatch& patch : bound.patches) {
      for (const ParameterRows& piece : patch.pieces)
        patches_on_[piece.parameter].insert(patches_.size());
      patches_.emplace_back(std::move(patch), shared_strength);
    }
  }

  [[nodiscard]] const std::map<std::string, std::int64_t>& new_biases() const {
    return new_biases_;
  }
  [[nodiscard]] bool is_patched(const std::string& name) const {
    return patches_on_.contains(name);
  }

  [[nodiscard]] std::vector<std::int64_t> shape(const std::string& name) const {
    std::vector<std::int64_t> shape =
        new_biases_.contains(name) ? std::vector{new_biases_.at(name)} : file_.record(name).shape;
    if (!is_patched(name)) return shape;
    for (const std::size_t index : patches_on_.at(name)) {
      if (const auto width = patches_[index].first.width) shape[1] = std::max(shape[1], *width);
    }
    return shape;
  }

  [[nodiscard]] Recipe recipe(const std::string& name) const {
    LiveWeights weights;
    std::set<std::size_t> patches;
    gather(name, weights, patches);
    for (const std::size_t index : patches)
      attach({&patches_[index].first, 1}, patches_[index].second, weights);
    return weights.at(name)->recipe();
  }

 private:
  /// T5's files hold its one table under two names, and a loader may read either.
  void repeat_on_tied_tables(std::vector<BoundPatch>& patches) const {
    constexpr std::array<std::string_view, 2> kNames{"shared.weight",
                                                     "encoder.embed_tokens.weight"};
    for (BoundPatch patch : std::vector(patches)) {
      for (std::size_t i = 0; i < kNames.size(); ++i) {
        std::string& name = patch.pieces.front().parameter;
        const std::string twin =
            without_suffix(name, kNames[i]).value_or("?") + std::string(kNames[1 - i]);
        const auto on_twin = [&](const BoundPatch& other) {
          return other.pieces.front().parameter == twin;
        };
        if (!file_.entries().contains(twin) ||
            file_.record(twin).shape != file_.record(name).shape ||
            std::ranges::any_of(patches, on_twin))
          continue;
        name = twin;
        patches.push_back(patch);
        break;
      }
    }
  }

  /// Collects a tensor, its patches, and the other tensors that those span.
  void gather(const std::string& name, LiveWeights& weights, std::set<std::size_t>& patches) const {
    if (weights.contains(name)) return;
    const Weight base =
        new_biases_.contains(name) ? Weight(at::zeros({new_biases_.at(name)})) : file_.weight(name);
    weights[name] = make_live(std::make_shared<LazyWeight>(base));
    if (!is_patched(name)) return;
    for (const std::size_t index : patches_on_.at(name)) {
      patches.insert(index);
      for (const ParameterRows& piece : patches_[index].first.pieces)
        gather(piece.parameter, weights, patches);
    }
  }

  const WeightFile& file_;
  std::vector<std::pair<BoundPatch, SharedStrength>> patches_;  ///< in stack order, with strengths
  std::map<std::string, std::set<std::size_t>> patches_on_;
  std::map<std::string, std::int64_t> new_biases_;
};

/// Scales and markers are written as the base has them where its storage is unchanged. If any
/// tensor's storage changes, all take ComfyUI's current layout, which cannot mix with the older.
bool keeps_layout(const WeightFile& file, const std::map<std::string, Quantization>& plan) {
  return std::ranges::all_of(plan, [&](const auto& entry) {
    const auto& [name, storage] = entry;
    return !file.entries().contains(name) ||
           (file.storage(name) == storage &&
            (storage.scaling != Scaling::kNone || file.entries().at(name).scale.empty()));
  });
}

TensorDeclaration declare_as_stored(const WeightFile& file, const std::string& name) {
  return {name, file.checkpoint().type_of(name), file.record(name).shape};
}

void copy_tensor(SafetensorsWriter& writer, const WeightFile& file, const std::string& name) {
  const at::Tensor tensor = file.checkpoint().map(name);
  writer.write(name, tensor);
  release_pages(tensor);
}

}  // namespace

MergeQuality merge_file(const std::filesystem::path& base, std::span<const AdapterUse> adapters,
                        const std::filesystem::path& output, const FileMergeOptions& options) {
  const WeightFile file(base);
  const std::vector<ParameterInfo> parameters = parameters_of(file);
  const std::vector<Component> components = components_of_file(parameters);
  AdaptedFile adapted(file);
  for (const AdapterUse& use : adapters) {
    BoundAdapter bound =
        bind_adapter(read_adapter(use.path), parameters, components, options.matching);
    if (options.on_report) options.on_report(use, bound.report);
    adapted.add(std::move(bound), use.strength);
  }
  std::map<std::string, Quantization> plan = plan_storage(file, parameters, options.format);
  const bool wide = options.format && !traits(*options.format).quantized();
  for (const auto& [name, length] : adapted.new_biases())
    plan.emplace(name, wide ? *options.format : Format::kF32);

  // In the base's layout, each planned weight brings its scale, and the rest is copied.
  const bool same_layout = keeps_layout(file, plan);
  std::set<std::string> copied;
  for (const auto& [name, record] : file.checkpoint().records()) {
    if (!plan.contains(name) && (same_layout || file.entries().contains(name))) copied.insert(name);
  }
  const auto own_scale = [&](const std::string& name) {
    return same_layout && file.entries().contains(name) ? file.entries().at(name).scale : "";
  };
  std::vector<TensorDeclaration> declarations;
  for (const auto& [name, storage] : plan) {
    if (const std::string scale = own_scale(name); !scale.empty()) {
      copied.erase(scale);
      declarations.push_back({name, traits(storage.format).code_type, adapted.shape(name)});
      declarations.push_back({scale, at::kFloat, file.record(scale).shape});
    } else {
      std::ranges::move(declare_weight(name, adapted.shape(name), storage),
                        std::back_inserter(declarations));
    }
  }
  for (const std::string& name : copied) declarations.push_back(declare_as_stored(file, name));
  Metadata metadata = file.checkpoint().metadata();
  if (!same_layout) metadata.erase("_quantization_metadata");

  SafetensorsWriter writer(output, std::move(declarations), metadata);
  for (const std::string& name : copied) copy_tensor(writer, file, name);
  std::int64_t total_values = 0;
  for (const auto& [name, storage] : plan)
    total_values += c10::multiply_integers(adapted.shape(name));
  std::int64_t done_values = 0;
  MergeQuality quality;
  for (const auto& [name, storage] : plan) {
    const Recipe recipe = adapted.recipe(name);
    const MergedWeight merged = merge(recipe, name, {storage, options.rounding});
    quality += merged.quality;
    if (const std::string scale = own_scale(name); !scale.empty()) {
      writer.write(name, merged.weight.codes());
      writer.write(scale, merged.weight.scales().view(file.record(scale).shape));
    } else {
      write_weight(writer, name, merged.weight);
    }
    file.checkpoint().release_all_pages();
    done_values += merged.weight.codes().numel();
    if (options.progress) options.progress(done_values, total_values);
  }
  writer.commit();
  return quality;
}

}  // namespace flyweight
