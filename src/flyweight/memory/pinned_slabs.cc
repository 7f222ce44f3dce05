#include "flyweight/memory/pinned_slabs.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include "flyweight/io/file.h"
#include "flyweight/quant/devices.h"

namespace flyweight {

/// torch's own pinned memory is rounded up to a power of two, and never given back.
class PinnedSlabs::Slab {
 public:
  Slab(at::Device device, std::int64_t bytes)
      : device_(device),
        memory_(weight_storage({std::max(bytes, kLeastOwnPagesBytes)}, at::kByte)) {
    const c10::DeviceGuard guard(device_);
    pinned_ = device_.is_cuda() &&
              kernels::cuda::pin(memory_.data_ptr(), memory_.nbytes(), device_.index());
    if (!pinned_) {
      TORCH_WARN_ONCE(
          "Weights could not be pinned in host memory, so they are copied more slowly.");
    }
  }
  ~Slab() {
    if (!pinned_) return;
    const c10::DeviceGuard guard(device_);
    kernels::cuda::unpin(memory_.data_ptr(), device_.index());
  }
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

  /// Null if it is full.
  void* take(std::int64_t bytes) {
    if (used_bytes_ + bytes > memory_.numel()) return nullptr;
    return memory_.data_ptr<std::uint8_t>() + std::exchange(used_bytes_, used_bytes_ + bytes);
  }

 private:
  at::Device device_;
  at::Tensor memory_;
  bool pinned_ = false;
  std::int64_t used_bytes_ = 0;
};

namespace {

void drop_slab(void* owner) { delete static_cast<std::shared_ptr<PinnedSlabs::Slab>*>(owner); }

}  // namespace

std::int64_t PinnedSlabs::room_for(std::int64_t bytes) {
  return kernels::round_up(bytes, kCacheLineBytes);
}

at::Tensor PinnedSlabs::copy_of(const at::Tensor& tensor) {
  const std::int64_t bytes = room_for(static_cast<std::int64_t>(tensor.nbytes()));
  std::unique_lock lock(mutex_);
  std::shared_ptr<Slab> slab = newest_.lock();
  void* data = slab ? slab->take(bytes) : nullptr;
  if (data == nullptr) {
    newest_ = slab = std::make_shared<Slab>(device_, std::max(bytes, slab_bytes_));
    data = slab->take(bytes);
  }
  lock.unlock();
  return at::for_blob(data, tensor.sizes())
      .context(new std::shared_ptr<Slab>(std::move(slab)), drop_slab)
      .options(tensor.scalar_type())
      .make_tensor()
      .copy_(tensor);
}

bool PinnedSlabs::holds(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().get_deleter() == drop_slab;
}

}  // namespace flyweight
