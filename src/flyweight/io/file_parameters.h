#pragma once

#include "flyweight/io/weight_file.h"
#include "flyweight/quant/parameter.h"

namespace flyweight {

/// A file's tensors as a model's parameters, with each layer's kind judged from its name and shape.
std::vector<ParameterInfo> parameters_of(const WeightFile& file);

/// How each floating-point tensor is to be stored when the file is written in `format`, or as it
/// is. An 8-bit format goes only to linear layers, the only ones whose scales ComfyUI reads.
std::map<std::string, Quantization> plan_storage(const WeightFile& file,
                                                 std::span<const ParameterInfo> parameters,
                                                 std::optional<Format> format);

}  // namespace flyweight
