// What a file says about how each of its layers is quantized.
#pragma once

#include "flyweight/io/checkpoint.h"

namespace flyweight {

inline constexpr std::string_view kMarkerLeaf = "comfy_quant";
inline constexpr std::string_view kLegacyMarkerLeaf = "scaled_fp8";
inline constexpr std::string_view kMarkersKey = "_quantization_metadata";
inline constexpr std::string_view kToolkitMarkersKey = "aitk_quantization";

struct Marker {
  std::string format;                    ///< empty if it only asks for precise products
  std::int64_t rotation = 1;             ///< convrot's group
  std::int64_t tile_size = 0;            ///< 0 if the scale's shape must tell
  std::vector<std::int64_t> shape = {};  ///< of a weight that is stored as blocks
  bool wants_precise_products = false;
};

/// The marker of each of `weights` that has one, in a tensor or in the header. Throws for a
/// quantization that Flyweight does not read.
std::map<std::string, Marker> read_markers(const Checkpoint& checkpoint,
                                           const std::set<std::string>& weights);

/// The text of the marker that describes this weight.
std::string marker_text(const Weight& form);

/// Names the quantization, and says what to use instead.
[[noreturn]] void refuse_quantization(const Checkpoint& checkpoint, std::string_view quantization,
                                      const std::string& tensor);

}  // namespace flyweight
