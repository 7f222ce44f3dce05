#pragma once

#include <map>
#include <optional>
#include <span>
#include <unordered_map>

#include "flyweight/io/naming/architecture.h"
#include "flyweight/quant/parameter.h"

namespace flyweight {

/// A layer of a model, or a bare parameter, which counts as a layer's weight.
struct Layer {
  const ParameterInfo* weight = nullptr;
  const ParameterInfo* bias = nullptr;  ///< null if it has none
};

struct LayerRows {
  Layer layer;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
};

/// What one name stands for: these runs of rows, stacked.
using Site = std::vector<LayerRows>;

/// Finds a model's layers by their own names or by those of its architecture's other naming,
/// dotted or flattened.
class LayerIndex {
 public:
  /// Indexes the parameters whose names start with `prefix`. They must outlive the index.
  LayerIndex(std::span<const ParameterInfo> parameters, const std::string& prefix);

  /// Null if there is no such layer. Throws if a flattened name fits two.
  [[nodiscard]] const Site* find(const std::string& name) const;

  [[nodiscard]] const Recognition& architecture() const { return architecture_; }

 private:
  void add_other_naming(const std::vector<Correspondence>& table);

  Recognition architecture_;
  std::map<std::string, Site> sites_;
  std::unordered_map<std::string, std::vector<std::string>> dotted_names_;  ///< by flattened name
};

/// A parameter's name as its layer's name and whether it is that layer's bias.
std::pair<std::string, bool> split_parameter_name(const std::string& name);

}  // namespace flyweight
