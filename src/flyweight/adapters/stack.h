#pragma once

#include "flyweight/adapters/live_weight.h"

namespace flyweight {

/// The live adapters on a set of weights, in the order in which they were added.
class AdapterStack {
 public:
  /// `weights` holds each of `parameters` under its name.
  AdapterStack(std::vector<ParameterInfo> parameters, std::vector<Component> components,
               LiveWeights weights);

  /// Applies it at once, or throws and changes nothing.
  AdapterReport add(const std::string& name, const Adapter& adapter, double strength = 1,
                    Matching matching = Matching::kSome);
  void set_strength(const std::string& name, double strength);
  void remove(const std::string& name);

  /// Count the changes: of which adapters there are, and of anything.
  [[nodiscard]] std::int64_t membership_version() const { return membership_version_; }
  [[nodiscard]] std::int64_t version() const { return version_; }

 private:
  [[nodiscard]] SharedStrength strength_of(const std::string& name) const;

  std::vector<ParameterInfo> parameters_;
  std::vector<Component> components_;
  LiveWeights weights_;
  std::map<std::string, SharedStrength> strengths_;
  std::int64_t membership_version_ = 0, version_ = 0;
};

}  // namespace flyweight
