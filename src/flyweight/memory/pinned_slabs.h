#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>

namespace flyweight {

/// Host memory that a CUDA device copies from on its own, taken a slab at a time. No part is handed
/// out twice, and a slab returns to the system with its last tensor.
class PinnedSlabs {
 public:
  PinnedSlabs(at::Device device, std::int64_t slab_bytes)
      : device_(device), slab_bytes_(slab_bytes) {}

  /// The room that a tensor of this size takes.
  static std::int64_t room_for(std::int64_t bytes);

  /// If pinning is refused the copy is in ordinary memory, which is slower, and the first refusal
  /// warns.
  at::Tensor copy_of(const at::Tensor& tensor);

  /// Whether the tensor came from `copy_of`.
  static bool holds(const at::Tensor& tensor);

  class Slab;

 private:
  const at::Device device_;
  const std::int64_t slab_bytes_;
  std::mutex mutex_;
  std::weak_ptr<Slab> newest_;
};

}  // namespace flyweight
