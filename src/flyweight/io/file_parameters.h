#pragma once

#include "flyweight/io/weight_file.h"
#include "flyweight/quant/parameter.h"

namespace flyweight {

/// A file's tensors as a model's parameters, with each layer's kind judged from its name and shape.
std::vector<ParameterInfo> parameters_of(const WeightFile& file);

struct StorageRequest {
  std::optional<Format> format;        ///< each tensor's own if not given
  std::vector<std::string> keep = {};  ///< parts of the names that stay as precise as they are
};

/// An outline of each weight as it is to be written, in a form that stock ComfyUI reads if a format
/// is asked for. An 8-bit format goes only to linear layers, and in a known architecture only to
/// those in its blocks.
std::map<std::string, Weight> plan_storage(const WeightFile& file,
                                           std::span<const ParameterInfo> parameters,
                                           const StorageRequest& request);

}  // namespace flyweight
