#pragma once

#include "flyweight/io/naming/layer_index.h"
#include "flyweight/io/weight_file.h"

namespace flyweight {

/// Where a model's tensor lies in a file: these runs of rows, stacked.
struct TensorSource {
  struct Run {
    std::string name;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
    bool operator==(const Run&) const = default;
  };

  std::vector<Run> runs;
  std::vector<std::int64_t> shape;
  bool transposed = false;

  /// Whether it can be a tensor of this shape. Layouts differ in dimensions of size one, and GGUF
  /// files fold a fifth dimension away.
  [[nodiscard]] bool fits(at::IntArrayRef wanted) const;

  bool operator==(const TensorSource&) const = default;
};

/// One model of a file, whose tensors are found by their names in either naming.
class FileComponent {
 public:
  FileComponent(std::shared_ptr<const WeightFile> file, std::string prefix);
  FileComponent(const FileComponent&) = delete;
  FileComponent& operator=(const FileComponent&) = delete;

  [[nodiscard]] const WeightFile& file() const { return *file_; }
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  [[nodiscard]] const Recognition& architecture() const { return index_.architecture(); }

  [[nodiscard]] std::optional<TensorSource> find(const std::string& name) const;

  /// As the file stores it. The source must fit `shape`.
  [[nodiscard]] LazyWeight::Pointer weight(const TensorSource& source, at::IntArrayRef shape) const;

  /// Its tensors that `sources` do not take whole, apart from those that never affect a result.
  [[nodiscard]] std::vector<std::string> unused(std::span<const TensorSource> sources) const;

 private:
  std::shared_ptr<const WeightFile> file_;
  std::string prefix_;
  std::vector<ParameterInfo> parameters_;
  LayerIndex index_;  ///< points into `parameters_`
};

/// The file under each prefix that a model of it may have.
std::vector<std::shared_ptr<const FileComponent>> possible_components(
    const std::shared_ptr<const WeightFile>& file);

}  // namespace flyweight
