#include "flyweight/adapters/merge_file.h"

#include <ATen/ops/zeros.h>

#include "flyweight/io/file_parameters.h"
#include "flyweight/io/rewriter.h"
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
        new_biases_.contains(name) ? std::vector{new_biases_.at(name)} : file_.shape(name);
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
        if (!file_.entries().contains(twin) || file_.shape(twin) != file_.shape(name) ||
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
  std::map<std::string, Weight> forms = plan_storage(file, parameters, {options.format});
  const bool wide = options.format && !traits(*options.format).quantized();
  for (const auto& [name, length] : adapted.new_biases()) {
    forms.emplace(name, outline({wide ? *options.format : Format::kF32, {length}}, Scaling::kNone));
  }
  std::int64_t total_values = 0;
  for (auto& [name, form] : forms) {
    form = outline(form.layout().with_shape(adapted.shape(name)), form.scaling());
    total_values += c10::multiply_integers(form.shape());
  }

  Rewriter rewriter(file, forms, output, /*may_keep_layout=*/true);
  std::int64_t done_values = 0;
  MergeQuality quality;
  for (const auto& [name, form] : forms) {
    if (adapted.is_patched(name) || adapted.new_biases().contains(name)) {
      const MergedWeight merged =
          merge(adapted.recipe(name), name,
                {Quantization(form.format(), form.scaling()), options.rounding});
      quality += merged.quality;
      rewriter.write(name, merged.weight);
    } else {
      rewriter.transcode(name);
    }
    done_values += c10::multiply_integers(form.shape());
    if (options.progress) options.progress(done_values, total_values);
  }
  rewriter.commit();
  return quality;
}

}  // namespace flyweight
