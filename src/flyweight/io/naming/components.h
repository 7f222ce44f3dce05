#pragma once

#include <span>
#include <string>
#include <vector>

#include "flyweight/quant/parameter.h"

namespace flyweight {

/// One model of a pipeline or of an all-in-one file.
struct Component {
  /// As diffusers names it, such as "text_encoder_2". Empty for a model on its own.
  std::string name;
  std::string prefix;  ///< what its parameters' names start with
};

/// What files put before a model's own names.
const std::vector<std::string_view>& known_prefixes();

/// The models in a file with these tensors.
std::vector<Component> components_of_file(std::span<const ParameterInfo> parameters);

}  // namespace flyweight
