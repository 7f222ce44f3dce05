#include <cuda_runtime.h>

#include <array>
#include <mutex>
#include <stdexcept>
#include <string>

#include "flyweight/kernels/cuda/programs.h"

namespace flyweight::kernels::cuda {
namespace {

struct DeviceThread {
  FLYWEIGHT_INLINE int block() const { return blockIdx.x; }
  FLYWEIGHT_INLINE int index() const { return threadIdx.x; }

  FLYWEIGHT_INLINE float exchange(float value, int distance, int width) const {
    return __shfl_xor_sync(warp_mask(index(), width), value, distance);
  }

  FLYWEIGHT_INLINE void meet(int width) const {
    if (width > kWarpThreads) {
      __syncthreads();
    } else {
      __syncwarp(warp_mask(index(), width));
    }
  }

  FLYWEIGHT_INLINE float* shared() const {
    __shared__ float of_warps[kBlockThreads / kWarpThreads];
    return of_warps;
  }
};

template <class Kind>
__global__ void __launch_bounds__(kBlockThreads)
    kernel(const __grid_constant__ Kind job, const Geometry geometry) {
  run_thread(DeviceThread(), job, geometry);
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("A CUDA kernel of Flyweight failed: ") +
                           cudaGetErrorString(status));
}

int find_capability(int device) {
  cudaFuncAttributes attributes;
  if (cudaSetDevice(device) != cudaSuccess ||
      cudaFuncGetAttributes(&attributes, kernel<AddGated>) != cudaSuccess) {
    cudaGetLastError();  // the driver is older than nvcc, or no kernel was built for this device
    return 0;
  }
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

}  // namespace

int compute_capability(int device) {
  constexpr int kMostDevices = 128;  // torch's index is a signed byte
  static std::array<std::once_flag, kMostDevices> asked;
  static std::array<int, kMostDevices> capabilities;
  std::call_once(asked.at(device), [&] { capabilities[device] = find_capability(device); });
  return capabilities[device];
}

void launch(const Job& job, int device, void* stream) {
  check(cudaSetDevice(device));
  with_kernel(job, [&]<class Kind>(const Kind& known, Geometry geometry) {
    if (geometry.blocks() > INT32_MAX)
      throw std::runtime_error("A matrix has too many rows for CUDA.");
    kernel<Kind><<<static_cast<unsigned>(geometry.blocks()), kBlockThreads, 0,
                   static_cast<cudaStream_t>(stream)>>>(known, geometry);
    check(cudaGetLastError());
  });
}

bool pin(void* data, std::size_t bytes, int device) {
  const bool pinned = cudaSetDevice(device) == cudaSuccess &&
                      cudaHostRegister(data, bytes, cudaHostRegisterPortable) == cudaSuccess;
  cudaGetLastError();
  return pinned;
}

void unpin(void* data, int device) {
  // These fail only if the device has, or if the process is ending.
  cudaSetDevice(device);
  cudaDeviceSynchronize();
  cudaHostUnregister(data);
  cudaGetLastError();
}

}  // namespace flyweight::kernels::cuda
