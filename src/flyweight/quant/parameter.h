#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flyweight {

/// The kind of layer that owns a tensor.
enum class LayerKind : std::uint8_t {
  kLinear,
  kTransposedLinear,  ///< stores [in, out], as GPT-2's Conv1D does
  kConvolution,
  kEmbedding,
  kNorm,
  kOther,
};

/// One named tensor of a model. A tied tensor appears once under each of its names.
struct ParameterInfo {
  std::string name;
  std::vector<std::int64_t> shape;
  LayerKind layer = LayerKind::kOther;
  bool floating = true;
  bool pinned_to_f32 = false;  ///< the model asks that it stay precise
  bool kept_by_class = false;  ///< the user asks that its class of layer stay precise
  bool may_gain_bias = false;  ///< its layer has no bias, but would use one
  std::int64_t identity = 0;   ///< equal for tied tensors, and only for them

  /// Whether it is its layer's `weight`, not a bias, a buffer or a bare table.
  [[nodiscard]] bool is_layer_weight() const {
    return name == "weight" || name.ends_with(".weight");
  }
};

}  // namespace flyweight
