#pragma once

#include "flyweight/io/file_component.h"

namespace flyweight {

struct LoadOptions {
  /// A level that the model's names have and a file's may lack, such as "transformer.".
  std::string model_prefix;
  bool mapped = true;
};

/// A file matched to a model's parameters. Constructing it finds every missing or misshapen
/// tensor, so a caller that changes its model afterwards never leaves it half loaded.
class ModelLoader {
 public:
  /// Of an all-in-one file or a pipeline's folder, it takes the model that fits.
  ModelLoader(const std::filesystem::path& path, std::vector<ParameterInfo> parameters,
              LoadOptions options);

  /// For each parameter, the first that has the same source. Tied parameters share one, unless
  /// the file gives them different values.
  [[nodiscard]] const std::vector<std::size_t>& owners() const { return owners_; }

  /// The model's tensors in the file that no parameter takes.
  [[nodiscard]] const std::vector<std::string>& unused() const { return match_.unused; }

  /// A floating-point parameter as the file stores it, or in `format` if that is narrower.
  [[nodiscard]] LazyWeight::Pointer weight(std::size_t parameter,
                                           std::optional<Quantization> format) const;

  /// A parameter's values in memory of their own.
  [[nodiscard]] at::Tensor tensor(std::size_t parameter, at::ScalarType type) const;

 private:
  struct Match {
    std::shared_ptr<const FileComponent> component;
    std::vector<TensorSource> sources = {};  ///< for each parameter; no runs if it is missing
    std::vector<std::string> missing = {}, misshapen = {}, unused = {};

    [[nodiscard]] std::size_t faults() const { return missing.size() + misshapen.size(); }
    [[nodiscard]] std::string place() const;
  };

  [[nodiscard]] Match match(std::shared_ptr<const FileComponent> component,
                            const std::string& model_prefix) const;
  [[nodiscard]] Match best_match(const std::filesystem::path& path) const;
  void find_owners();

  std::vector<ParameterInfo> parameters_;
  LoadOptions options_;
  Match match_;
  std::vector<std::size_t> owners_;
};

}  // namespace flyweight
