// Quantized layouts: which tensors of a checkpoint are scales and markers of which weights.
#pragma once

#include <set>

#include "flyweight/io/checkpoint.h"
#include "flyweight/io/lazy_weight.h"

namespace flyweight {

/// A checkpoint whose scales and markers are joined to their weights.
class WeightFile {
 public:
  /// Tensors named in `own_names` are the model's own, even if they look like a scale. Throws for a
  /// scale without a weight, and for layouts that Flyweight cannot decode.
  explicit WeightFile(const std::filesystem::path& path,
                      const std::set<std::string>& own_names = {});

  struct Entry {
    std::string codes;                          ///< the name of the tensor that holds them
    std::string scale = {};                     ///< its scale's name, or empty
    std::optional<Weight> form = std::nullopt;  ///< an outline, unless the tensor is no weight
  };

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }

  /// Every tensor that is not a scale or a marker.
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  /// Of an entry's codes.
  [[nodiscard]] const TensorRecord& record(const std::string& name) const {
    return checkpoint_.records().at(entries_.at(name).codes);
  }

  /// Of an entry's values.
  [[nodiscard]] std::vector<std::int64_t> shape(const std::string& name) const;

  /// Throws for a tensor that is no weight.
  [[nodiscard]] LazyWeight::Pointer lazy_weight(const std::string& name) const;
  [[nodiscard]] Weight weight(const std::string& name) const { return lazy_weight(name)->values(); }

 private:
  Checkpoint checkpoint_;
  std::map<std::string, Entry> entries_;
};

}  // namespace flyweight
