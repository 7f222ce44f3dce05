#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "flyweight/adapters/algebra.h"

namespace flyweight {

/// A regular expression that must match the end of a layer's path, from a dot on.
class PathPattern {
 public:
  explicit PathPattern(const std::string& expression);
  [[nodiscard]] bool matches(const std::string& path) const;

 private:
  std::shared_ptr<void> compiled_;
};

/// What PEFT keeps beside an adapter's tensors, because they hold no alpha.
struct PeftConfig {
  std::optional<double> alpha;
  std::int64_t rank = 0;
  std::vector<std::pair<PathPattern, double>> alpha_patterns;
  std::vector<std::pair<PathPattern, double>> rank_patterns;
  std::vector<PathPattern> feedforward_patterns;
  bool rslora = false;
  bool fan_in_fan_out = false;
  std::string base_changing_init;  ///< such as "pissa", if training altered the base weights

  /// Gives a layer its settings. An alpha that it already has stays.
  void configure(const std::string& path, LayerTensors& layer) const;
};

/// The text of an adapter_config.json. `what` names it in errors.
PeftConfig parse_peft_config(const std::string& text, const std::string& what);

/// diffusers' `lora_adapter_metadata`, by component. Fields with no component go under "".
std::map<std::string, PeftConfig> parse_adapter_metadata(const std::string& text,
                                                         const std::string& what);

}  // namespace flyweight
