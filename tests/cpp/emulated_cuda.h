#pragma once

#include "flyweight/kernels/cuda/launch.h"

namespace flyweight::testing {

/// Runs the CUDA kernels' own code on host memory, with a host thread for each thread of a block.
void emulate(const kernels::cuda::Job& job);

}  // namespace flyweight::testing
