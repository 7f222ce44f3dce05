// Operators name a weight by a handle: an int64 scalar that keeps the weight alive. Formats,
// adapters and strengths stay behind it, so changing them never makes torch.compile recompile.
#pragma once

#include "flyweight/adapters/live_weight.h"

namespace flyweight::python {

at::Tensor make_handle(std::shared_ptr<LiveWeight> weight);

std::shared_ptr<LiveWeight> weight_of(const at::Tensor& handle);

}  // namespace flyweight::python
