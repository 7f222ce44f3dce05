#include "flyweight/kernels/cpu/scratch.h"

#include <hwy/aligned_allocator.h>
#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

namespace flyweight::kernels {

struct Scratch::Arena {
  struct Buffer {
    hwy::AlignedFreeUniquePtr<std::uint8_t[]> data;
    std::size_t bytes = 0;
  };

  static Arena& of_this_thread() {
    thread_local Arena arena;
    return arena;
  }

  std::vector<Buffer> buffers;
  std::size_t in_use = 0;
};

Scratch::Scratch() : arena_(Arena::of_this_thread()), first_buffer_(arena_.in_use) {}

Scratch::~Scratch() { arena_.in_use = first_buffer_; }

void* Scratch::take_bytes(std::size_t bytes) {
  if (arena_.in_use == arena_.buffers.size()) arena_.buffers.emplace_back();
  Arena::Buffer& buffer = arena_.buffers[arena_.in_use++];
  if (buffer.bytes < bytes) {
    buffer = {};
    buffer.data = hwy::AllocateAligned<std::uint8_t>(bytes);
    if (!buffer.data) throw std::bad_alloc();
    buffer.bytes = bytes;
    prefer_huge_pages(buffer.data.get(), bytes);
  }
  return buffer.data.get();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  if (std::align(kHugePageBytes, kHugePageBytes, data, bytes) != nullptr) {
    madvise(data, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace flyweight::kernels
