#include "flyweight/quant/devices.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>

namespace flyweight {

int cuda_capability(at::Device device) {
  if (!device.is_cuda()) return 0;
  const c10::DeviceGuard guard(device);
  return kernels::cuda::compute_capability(guard.current_device().index());
}

void run_on_cuda(const kernels::cuda::Job& job, at::Device device) {
  const c10::DeviceGuard guard(device);
  const c10::DeviceIndex index = guard.current_device().index();
  kernels::cuda::launch(job, index, at::accelerator::getCurrentStream(index).native_handle());
}

}  // namespace flyweight
