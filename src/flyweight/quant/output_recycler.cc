#include "flyweight/quant/output_recycler.h"

#include <ATen/EmptyTensor.h>

#include "flyweight/kernels/cpu/scratch.h"

namespace flyweight {
namespace {

constexpr std::int64_t kLeastBytes = 1 << 20;

thread_local OutputRecycler* current = nullptr;

}  // namespace

OutputRecycler::OutputRecycler(std::int64_t most_bytes)
    : outer_(std::exchange(current, this)), bytes_left_(most_bytes) {}

OutputRecycler::~OutputRecycler() { current = outer_; }

at::Tensor OutputRecycler::empty(at::IntArrayRef shape, at::ScalarType type) {
  const auto bytes = static_cast<std::int64_t>(
      at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(type)));
  OutputRecycler* const recycler = bytes >= kLeastBytes ? current : nullptr;
  if (recycler != nullptr) {
    for (const c10::Storage& storage : recycler->storages_) {
      if (storage.unique() && std::cmp_equal(storage.nbytes(), bytes)) {
        return at::Tensor(at::detail::empty_cpu({0}, type)).set_(storage, 0, shape);
      }
    }
  }
  at::Tensor tensor = at::detail::empty_cpu(shape, type);
  kernels::prefer_huge_pages(tensor.data_ptr(), bytes);
  if (recycler != nullptr && bytes <= recycler->bytes_left_) {
    recycler->bytes_left_ -= bytes;
    recycler->storages_.push_back(tensor.storage());
  }
  return tensor;
}

}  // namespace flyweight
