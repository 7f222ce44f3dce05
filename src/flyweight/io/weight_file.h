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
    std::string scale;                    ///< its scale's name, or empty
    std::vector<std::string> companions;  ///< scales and markers, used or not
  };

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }

  /// Every tensor that is not a scale or a marker.
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  [[nodiscard]] const TensorRecord& record(const std::string& name) const {
    return checkpoint_.records().at(name);
  }

  /// How a weight is stored, or nullopt for a tensor that is no weight.
  [[nodiscard]] std::optional<Quantization> storage(const std::string& name) const;

  [[nodiscard]] LazyWeight::Pointer lazy_weight(const std::string& name) const;
  [[nodiscard]] Weight weight(const std::string& name) const { return lazy_weight(name)->values(); }

 private:
  Checkpoint checkpoint_;
  std::map<std::string, Entry> entries_;
};

/// The tensors that hold one weight in ComfyUI's layout: codes, scale and marker.
std::vector<TensorDeclaration> declare_weight(const std::string& name, at::IntArrayRef shape,
                                              Quantization storage);

/// Writes what `declare_weight` declared.
void write_weight(SafetensorsWriter& writer, const std::string& name, const Weight& weight);

/// Writes `weights` in ComfyUI's layout, and `tensors` as they are.
void save_weights(const std::filesystem::path& path,
                  const std::map<std::string, LazyWeight::Pointer>& weights,
                  const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata);

}  // namespace flyweight
