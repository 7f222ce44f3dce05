#pragma once

#include "flyweight/io/weight_file.h"
#include "flyweight/quant/parameter.h"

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
  ModelLoader(const std::filesystem::path& path, std::vector<ParameterInfo> parameters,
              LoadOptions options);

  /// The file's name for each parameter. Tied parameters have the same one, unless the file gives
  /// them different values.
  [[nodiscard]] const std::vector<std::string>& sources() const { return sources_; }

  /// The file's tensors that no parameter takes, apart from those that never affect a result.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }

  /// A floating-point parameter as the file stores it, or in `format` if that is narrower.
  [[nodiscard]] LazyWeight::Pointer weight(std::size_t parameter,
                                           std::optional<Quantization> format) const;

  /// A parameter's values in memory of their own.
  [[nodiscard]] at::Tensor tensor(std::size_t parameter, at::ScalarType type) const;

 private:
  void find_sources();
  void share_tied_sources();
  void check_sources() const;

  std::vector<ParameterInfo> parameters_;
  LoadOptions options_;
  WeightFile file_;
  std::vector<std::string> sources_;
  std::vector<std::string> unused_;
};

}  // namespace flyweight
