#include <stdexcept>

#include "flyweight/kernels/cuda/launch.h"

namespace flyweight::kernels::cuda {

int compute_capability(int /*device*/) { return 0; }

void launch(const Job& /*job*/, int /*device*/, void* /*stream*/) {
  throw std::runtime_error("Flyweight was built without its CUDA kernels.");
}

bool pin(void* /*data*/, std::size_t /*bytes*/, int /*device*/) { return false; }

void unpin(void* /*data*/, int /*device*/) {}

}  // namespace flyweight::kernels::cuda
