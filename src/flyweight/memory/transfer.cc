#include "flyweight/memory/transfer.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include "flyweight/io/file.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

std::span<std::byte> from_first_page(const at::Tensor& memory, std::size_t bytes) {
  void* data = memory.data_ptr();
  std::size_t room = memory.nbytes();
  return {static_cast<std::byte*>(std::align(kDiskBlockBytes, bytes, data, room)), bytes};
}

class HostTransfer : public Transfer {
 public:
  explicit HostTransfer(std::int64_t bytes)
      : memory_(weight_storage({bytes + kDiskBlockBytes}, at::kByte)),
        buffer_(from_first_page(memory_, bytes)) {}

  [[nodiscard]] std::span<std::byte> buffer() const override { return buffer_; }
  Delivery deliver(const at::Tensor& staged, std::int64_t /*offset*/) override {
    return {staged, nullptr};
  }
  std::unique_ptr<Fence> mark_compute() override { return nullptr; }

 private:
  at::Tensor memory_;
  std::span<std::byte> buffer_;
};

class EventFence : public Fence {
 public:
  explicit EventFence(const c10::Stream& stream)
      : event_(stream.device_type()), device_(stream.device_index()) {
    event_.record(stream);
  }

  [[nodiscard]] bool passed() const override { return event_.query(); }
  void wait() const override { event_.synchronize(); }
  void hold_back_compute() const override {
    event_.block(at::accelerator::getCurrentStream(device_));
  }

 private:
  c10::Event event_;
  c10::DeviceIndex device_;
};

class StreamTransfer : public Transfer {
 public:
  StreamTransfer(at::Device device, std::int64_t bytes)
      : host_memory_(pinned_if_possible(bytes + kDiskBlockBytes)),
        buffer_(from_first_page(host_memory_, bytes)),
        device_memory_(at::empty({bytes}, at::dtype(at::kByte).device(device))),
        copies_(c10::impl::VirtualGuardImpl(device.type())
                    .getStreamFromGlobalPool(device_memory_.device())) {
    // The allocator may have handed out memory that earlier work is still using.
    EventFence(at::accelerator::getCurrentStream(copies_.device_index())).wait();
  }

  ~StreamTransfer() override {
    // torch would keep it locked for a later request of the same size.
    host_memory_.reset();
    try {
      if (at::HostAllocator* allocator = at::getHostAllocator(copies_.device_type()))
        allocator->empty_cache();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, or the
                                   // process is ending
    }
  }
  StreamTransfer(const StreamTransfer&) = delete;
  StreamTransfer& operator=(const StreamTransfer&) = delete;

  [[nodiscard]] std::span<std::byte> buffer() const override { return buffer_; }

  Delivery deliver(const at::Tensor& staged, std::int64_t offset) override {
    const c10::StreamGuard on_copy_stream(copies_);
    at::Tensor target = device_memory_.narrow(0, offset, static_cast<std::int64_t>(staged.nbytes()))
                            .view(staged.scalar_type())
                            .view(staged.sizes());
    target.copy_(staged, /*non_blocking=*/true);
    return {target, std::make_unique<EventFence>(copies_)};
  }

  std::unique_ptr<Fence> mark_compute() override {
    return std::make_unique<EventFence>(at::accelerator::getCurrentStream(copies_.device_index()));
  }

 private:
  at::Tensor host_memory_;
  std::span<std::byte> buffer_;
  at::Tensor device_memory_;
  c10::Stream copies_;
};

}  // namespace

at::Tensor pinned_if_possible(std::int64_t bytes) {
  try {
    return at::empty({bytes}, at::dtype(at::kByte).pinned_memory(true));
  } catch (const c10::Error&) {
    TORCH_WARN_ONCE(
        "Host memory could not be pinned, so weights are copied from ordinary memory, more "
        "slowly.");
    return weight_storage({bytes}, at::kByte);
  }
}

std::unique_ptr<Transfer> make_transfer(at::Device device, std::int64_t bytes) {
  const c10::InferenceMode writable_from_any_thread(false);
  if (device.is_cpu()) return std::make_unique<HostTransfer>(bytes);
  return std::make_unique<StreamTransfer>(device, bytes);
}

}  // namespace flyweight
