// How trainers spell an adapter's keys: <prefix><layer><suffix>.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace flyweight {

struct KeyParts {
  std::string layer;  ///< with its prefix
  std::string role;   ///< what the suffix means to an algebra, or "alpha"
};

/// Nullopt if no algebra knows the suffix.
std::optional<KeyParts> split_key(std::string key);

struct LayerName {
  /// "transformer" for any denoiser, "text_encoder" to "text_encoder_3", or empty if unsaid.
  std::string component;
  std::string prefix;   ///< the first one, as written
  std::string dialect;  ///< who writes that prefix
  /// The name as written, then with each prefix taken off in turn. A model may have a level of
  /// its own that looks like a prefix.
  std::vector<std::string> candidates;
};

LayerName parse_layer_name(const std::string& layer);

}  // namespace flyweight
