// The CUDA kernels. The build picks launch.cu, or absent.cc if it has no CUDA.
#pragma once

#include <variant>

#include "flyweight/kernels/jobs.h"
#include "flyweight/kernels/merged.h"

namespace flyweight::kernels::cuda {

/// From any matrix to f32, f16 or bf16.
struct Decode {
  MatrixView source;
  MutableMatrix target;
};

constexpr Extent extent_of(const Decode& job) { return {job.source.rows, job.source.columns}; }

using Job = std::variant<RowJob, Decode, MeasureMerged, RoundMerged>;

// All leave the device current. The caller restores the earlier one.

/// Such as 89 for 8.9. Zero if the kernels were not built, or cannot run on this device.
int compute_capability(int device);

/// Queues the job on a cudaStream_t of the device, and waits for nothing. Throws
/// std::runtime_error.
void launch(const Job& job, int device, void* stream);

/// Lets every device copy from these whole pages on its own. False if that is refused.
bool pin(void* data, std::size_t bytes, int device);

/// Waits for the device's copies first.
void unpin(void* data, int device);

}  // namespace flyweight::kernels::cuda
