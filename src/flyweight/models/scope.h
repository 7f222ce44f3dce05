// How a model takes its weights from a file.
#pragma once

#include "flyweight/io/config.h"
#include "flyweight/io/file_component.h"
#include "flyweight/memory/inventory.h"

namespace flyweight {

/// One model as it lies on disk.
struct ModelSource {
  std::shared_ptr<const FileComponent> tensors;
  Config config;
  bool config_is_borrowed = false;  ///< from a model of the same widths, which may have more blocks

  [[nodiscard]] std::string path() const { return tensors->file().checkpoint().path().string(); }
};

struct ModelSettings {
  at::ScalarType type = at::kFloat;  ///< of activations
  std::optional<Format> quantize =
      std::nullopt;  ///< for the linear layers that `convert` would pick
  Matmul matmul = Matmul::kPrecise;
};

/// The weights that models have taken, as adapters and plans see them.
struct ModelWeights {
  std::vector<ParameterInfo> parameters;
  LiveWeights by_name;
  /// Tensors that are used at the same stage of the work, in the order of their use.
  std::map<std::string, std::vector<ModelTensor>> stages;
};

/// A place in a model's tree of names, which are diffusers' and transformers' whatever the file's
/// are.
class Scope {
 public:
  /// Weights go to `weights` under the name `component`, and to the stage of that name.
  Scope(ModelSource source, const std::string& component, ModelSettings settings,
        ModelWeights& weights);

  [[nodiscard]] Scope operator/(std::string_view child) const;
  [[nodiscard]] Scope operator/(std::int64_t index) const { return *this / std::to_string(index); }
  /// The same place, whose weights belong to another stage.
  [[nodiscard]] Scope in_stage(std::string stage) const;

  [[nodiscard]] const ModelSource& source() const { return model_->source; }
  [[nodiscard]] const Config& config() const { return model_->source.config; }
  [[nodiscard]] at::ScalarType type() const { return model_->settings.type; }

  [[nodiscard]] bool has(std::string_view name) const;
  /// How many numbered members of this list have the tensor `name`.
  [[nodiscard]] std::int64_t count(std::string_view name) const;
  /// One size of a tensor, at least 1.
  [[nodiscard]] std::int64_t size(std::string_view name, std::size_t dimension) const;

  /// Throws unless the file has it in this shape. A vector is read now, and the rest when it is
  /// used.
  [[nodiscard]] std::shared_ptr<LiveWeight> take(std::string_view name, at::IntArrayRef shape,
                                                 LayerKind layer) const;

  /// Throws if the config has `key` and gives it another value than the shapes do.
  void require_config_agrees(const std::string& key, std::int64_t found) const;

  /// Throws if the file's model has tensors that nothing took, unless their names have one of
  /// `parts`.
  void require_all_taken(std::initializer_list<std::string_view> parts = {}) const;

 private:
  struct Model {
    ModelSource source;
    std::string component;
    ModelSettings settings;
    ModelWeights* weights;
    std::vector<TensorSource> taken = {};
  };

  [[nodiscard]] TensorSource locate(std::string_view name) const;

  std::shared_ptr<Model> model_;
  std::string stage_;
  std::string prefix_;
};

}  // namespace flyweight
