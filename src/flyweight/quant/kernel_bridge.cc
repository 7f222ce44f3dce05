#include "flyweight/quant/kernel_bridge.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include "flyweight/kernels/cpu/scratch.h"
#include "flyweight/quant/devices.h"
#include "flyweight/quant/output_recycler.h"

namespace flyweight {
namespace {

using Work = std::function<void(int)>;

// at::parallel_for is a template that is serial unless this file links an OpenMP of its own.
void run_in_torch(int workers, const Work& work) {
  const auto run_range = [](std::int64_t begin, std::int64_t end, void* context) {
    for (std::int64_t worker = begin; worker < end; ++worker) {
      (*static_cast<const Work*>(context))(static_cast<int>(worker));
    }
  };
  TORCH_CHECK(torch_parallel_for(0, workers, 1, run_range, const_cast<Work*>(&work)) == 0,
              "A CPU kernel failed in torch's thread pool.");
}

std::optional<kernels::Encoding> encoding_of(const at::Tensor& tensor) {
  const std::optional<Format> format = format_of(tensor.scalar_type());
  return format ? traits(*format).encoding : std::nullopt;
}

}  // namespace

kernels::ThreadPool torch_threads() { return {at::get_num_threads(), run_in_torch}; }

void run_tasks(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  std::vector<std::exception_ptr> failures(count);
  const bool in_inference = c10::InferenceMode::is_enabled();
  torch_threads().for_each(count, [&](std::int64_t i, int) {
    try {
      std::optional<c10::InferenceMode> mode;  // without it, inference tensors cannot be written
      if (in_inference) mode.emplace();
      task(i);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

bool kernels_can_read(const at::Tensor& tensor) {
  return tensor.is_cpu() && encoding_of(tensor).has_value();
}

bool kernels_can_decode(const Weight& weight) {
  return has_kernels(weight.device()) && traits(weight.format()).encoding &&
         weight.layout().rotation <= kernels::kMostRotation;
}

kernels::MutableMatrix as_matrix(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), encoding_of(tensor).value(),
          row_count(tensor.sizes()), column_count(tensor.sizes()),
          tensor.dim() == 0 ? 0 : tensor.stride(0) * tensor.element_size()};
}

kernels::MatrixView view_of(const at::Tensor& tensor) {
  return tensor.defined() ? as_matrix(tensor).view() : kernels::MatrixView();
}

kernels::MutableMatrix as_matrix(const Weight& weight) {
  const at::Tensor& codes = weight.codes();
  const at::Tensor& scales = weight.scales();
  const kernels::Encoding encoding = traits(weight.format()).encoding.value();
  const kernels::BlockSize block = kernels::block_size(encoding);
  const std::int64_t row_bytes = column_count(codes.sizes()) * codes.element_size();
  return {static_cast<std::byte*>(codes.data_ptr()),
          encoding,
          row_count(codes.sizes()),
          row_bytes / block.bytes * block.values,
          row_bytes,
          scales.defined() ? scales.const_data_ptr<float>() : nullptr,
          scales.defined() && scales.dim() > 0 ? column_count(scales.sizes()) : 0,
          weight.layout().tile_rows,
          weight.layout().tile_columns,
          weight.layout().rotation};
}

at::Tensor kernel_output(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  if (!device.is_cpu()) return at::empty(shape, at::dtype(type).device(device));
  return OutputRecycler::empty(shape, type);
}

at::Tensor weight_storage(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  const std::size_t bytes =
      at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(type));
  if (bytes < kLeastOwnPagesBytes || !device.is_cpu()) return kernel_output(shape, type, device);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  kernels::prefer_huge_pages(data, bytes);
  return at::from_blob(data, shape, [bytes](void* memory) { munmap(memory, bytes); }, type);
}

}  // namespace flyweight
