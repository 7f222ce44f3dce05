// Runs the kernels that the CPU and CUDA both have, on whichever device the data is.
#pragma once

#include <c10/core/Device.h>

#include "flyweight/kernels/cpu/jobs.h"
#include "flyweight/kernels/cpu/rounding.h"
#include "flyweight/kernels/cuda/launch.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {

/// Such as 89 for 8.9, or zero unless it is a CUDA device on which our kernels run.
int cuda_capability(at::Device device);

inline bool has_kernels(at::Device device) {
  return device.is_cpu() || cuda_capability(device) != 0;
}

/// Whether kernels can read and write activations of this type.
inline bool is_activation_type(at::ScalarType type) {
  return type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
}

inline bool has_kernels(at::Device device, at::ScalarType type) {
  return is_activation_type(type) && has_kernels(device);
}

/// On the device's current stream, without waiting.
void run_on_cuda(const kernels::cuda::Job& job, at::Device device);

/// The device has kernels.
template <class Job>
void run_on(at::Device device, const Job& job) {
  if (device.is_cpu()) return kernels::run(job, torch_threads());
  run_on_cuda(job, device);
}

}  // namespace flyweight
