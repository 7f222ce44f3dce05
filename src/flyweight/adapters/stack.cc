#include "flyweight/adapters/stack.h"

namespace flyweight {

AdapterStack::AdapterStack(std::vector<ParameterInfo> parameters, std::vector<Component> components,
                           LiveWeights weights)
    : parameters_(std::move(parameters)),
      components_(std::move(components)),
      weights_(std::move(weights)) {}

AdapterReport AdapterStack::add(const std::string& name, const Adapter& adapter, double strength,
                                Matching matching) {
  TORCH_CHECK_VALUE(!strengths_.contains(name), "There is an adapter named '", name, "' already.");
  const auto shared = std::make_shared<Strength>(strength);
  BoundAdapter bound = bind_adapter(adapter, parameters_, components_, matching);
  for (const BoundPatch& patch : bound.patches) {
    const std::string& parameter = patch.pieces.front().parameter;
    TORCH_CHECK_VALUE(!patch.width || *patch.width <= weights_.at(parameter)->outline().shape[1],
                      adapter.origin, " gives ", parameter, " ", patch.width.value_or(0),
                      " inputs, so it is a control adapter and needs a control image.");
  }
  strengths_[name] = shared;
  ++membership_version_;
  ++version_;
  try {
    attach(bound.patches, shared, weights_);
  } catch (...) {
    remove(name);
    throw;
  }
  return std::move(bound.report);
}

SharedStrength AdapterStack::strength_of(const std::string& name) const {
  const auto found = strengths_.find(name);
  TORCH_CHECK_VALUE(found != strengths_.end(), "There is no adapter named '", name, "'.");
  return found->second;
}

void AdapterStack::set_strength(const std::string& name, double strength) {
  strength_of(name)->set(strength);
  ++version_;
}

void AdapterStack::remove(const std::string& name) {
  const SharedStrength strength = strength_of(name);
  for (const auto& [parameter, weight] : weights_) weight->remove_edits(strength);
  strengths_.erase(name);
  ++membership_version_;
  ++version_;
}

}  // namespace flyweight
