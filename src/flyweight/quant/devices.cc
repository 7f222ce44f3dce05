#include "flyweight/quant/devices.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>

namespace flyweight {

int cuda_capability(at::Device device) {
  if (!device.is_cuda()) return 0;
  const c10::DeviceGuard guard(device);
  const int capability = kernels::cuda::compute_capability(guard.current_device().index());
  if (capability == 0) {
    TORCH_WARN_ONCE("Flyweight has no kernels that run on ", device,
                    ", so it uses slower PyTorch operations there. "
                    "Build it with an nvcc that knows this GPU and is no newer than its driver.");
  }
  return capability;
}

void run_on_cuda(const kernels::cuda::Job& job, at::Device device) {
  const c10::DeviceGuard guard(device);
  const c10::DeviceIndex index = guard.current_device().index();
  kernels::cuda::launch(job, index, at::accelerator::getCurrentStream(index).native_handle());
}

}  // namespace flyweight
