#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

namespace flyweight {

/// A point in the work that a device has been given.
class Fence {
 public:
  virtual ~Fence() = default;
  [[nodiscard]] virtual bool passed() const = 0;
  virtual void wait() const = 0;
  /// Makes the work that this thread gives the device from now on wait for the fence.
  virtual void hold_back_compute() const = 0;
};

/// One staging buffer, and the way from it to where layers run. Null fences have passed.
class Transfer {
 public:
  struct Delivery {
    at::Tensor tensor;
    std::shared_ptr<Fence> arrived;
  };

  virtual ~Transfer() = default;

  /// In host memory, starting on a page.
  [[nodiscard]] virtual std::span<std::byte> buffer() const = 0;

  /// Starts moving `staged`, which lies in the part of the buffer from `offset` on. The result
  /// belongs to that part too.
  virtual Delivery deliver(const at::Tensor& staged, std::int64_t offset) = 0;

  /// Marks the end of the work that this thread has given the device so far.
  virtual std::unique_ptr<Fence> mark_compute() = 0;
};

/// For the CPU, layers read the buffer itself. Other devices get a buffer of their own, and a
/// stream that copies to it from pinned memory.
std::unique_ptr<Transfer> make_transfer(at::Device device, std::int64_t bytes);

/// Host memory that a device can copy from on its own. If pinning is refused it is ordinary
/// memory, which is slower, and the first refusal warns.
at::Tensor pinned_if_possible(std::int64_t bytes);

}  // namespace flyweight
