#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "flyweight/quant/parameter.h"

namespace flyweight {

/// For each parameter, why it stays precise, or nullopt if it is to be quantized. `keep` holds
/// parts of names. A reason to keep one name of a tied tensor keeps them all.
std::vector<std::optional<std::string>> reasons_to_keep(std::span<const ParameterInfo> parameters,
                                                        std::span<const std::string> keep);

}  // namespace flyweight
