#include "flyweight/io/mapping.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

void drop_mapping(void* owner) { delete static_cast<std::shared_ptr<Mapping>*>(owner); }

void advise(std::byte* data, std::size_t bytes, int advice) {
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(data) % getpagesize();
  madvise(data - into_page, bytes + into_page, advice);
}

void read_ranges(std::span<const FileRange> ranges, std::byte* target) {
  for (const auto& [mapping, offset, bytes] : ranges) {
    mapping->file().read(offset, std::span(target, bytes));
    target += bytes;
  }
}

bool can_map(const FileTensor& tensor) {
  return tensor.ranges.size() == 1 && tensor.bytes() != 0 &&
         tensor.ranges.front().offset % c10::elementSize(tensor.type) == 0;
}

}  // namespace

Mapping::Mapping(const std::filesystem::path& path) : file_(path) {
  if (file_.size_bytes() == 0) return;
  data_ = mmap(nullptr, file_.size_bytes(), PROT_READ, MAP_PRIVATE, file_.descriptor(), 0);
  if (data_ == MAP_FAILED) throw_file_error(path, errno);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, file_.size_bytes());
}

bool Mapping::is_cached(std::int64_t offset) const {
  unsigned char flags = 0;
  return mincore(data() + offset - offset % getpagesize(), 1, &flags) != 0 || (flags & 1) != 0;
}

void Mapping::release_pages() const { madvise(data_, file_.size_bytes(), MADV_DONTNEED); }

std::int64_t FileTensor::bytes() const {
  return c10::multiply_integers(shape) * static_cast<std::int64_t>(c10::elementSize(type));
}

FileTensor FileTensor::rows(std::int64_t first, std::int64_t count) const {
  TORCH_INTERNAL_ASSERT(ranges.size() == 1 && first + count <= row_count(shape));
  const auto row_bytes = column_count(shape) * static_cast<std::int64_t>(c10::elementSize(type));
  FileTensor part = *this;
  part.ranges.front().offset += first * row_bytes;
  part.ranges.front().bytes = count * row_bytes;
  part.shape.front() = count;
  return part;
}

void FileTensor::require_unchanged() const {
  for (const FileRange& range : ranges) range.mapping->file().require_unchanged();
}

at::Tensor FileTensor::read() const {
  at::Tensor tensor = weight_storage(shape, type);
  read_ranges(ranges, static_cast<std::byte*>(tensor.data_ptr()));
  return tensor;
}

at::Tensor FileTensor::read_in_place_of_map() const {
  const std::int64_t lead = ranges.front().offset % kCacheLineBytes;
  if (lead == 0 || !can_map(*this)) return read();
  const at::Tensor memory = weight_storage({lead + bytes()}, at::kByte);
  std::byte* data = static_cast<std::byte*>(memory.data_ptr()) + lead;
  read_ranges(ranges, data);
  return at::from_blob(data, shape, [memory](void*) {}, type);
}

at::Tensor FileTensor::map() const {
  if (!can_map(*this)) return read();
  const FileRange& range = ranges.front();
  std::byte* data = range.mapping->data() + range.offset;
  // In order and at once. Kernels visit rows out of order, which would defeat read-ahead.
#ifdef MADV_POPULATE_READ
  advise(data, bytes(), MADV_POPULATE_READ);
#endif
  return at::for_blob(data, shape)
      .context(new std::shared_ptr<Mapping>(range.mapping), drop_mapping)
      .options(type)
      .make_tensor();
}

std::int64_t FileTensor::stream_bytes() const {
  return kernels::round_up(ranges.front().offset % kDiskBlockBytes + bytes(), kDiskBlockBytes);
}

at::Tensor FileTensor::stream(std::span<std::byte> buffer) const {
  const auto& [mapping, offset, first_bytes] = ranges.front();
  std::int64_t lead = offset % kDiskBlockBytes;
  if (ranges.size() > 1 || mapping->is_cached(offset + first_bytes / 2)) {
    read_ranges(ranges, buffer.data() + lead);
  } else {
    mapping->file().read_uncached(offset - lead, buffer.first(stream_bytes()), lead + bytes());
  }
  require_unchanged();
  if (!can_map(*this)) {
    std::memmove(buffer.data(), buffer.data() + lead, bytes());
    lead = 0;
  }
  return at::from_blob(buffer.data() + lead, shape, type);
}

bool is_mapped(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().data_ptr().get_deleter() == drop_mapping;
}

void release_pages(const at::Tensor& tensor) {
  if (!is_mapped(tensor)) return;
  advise(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes(), MADV_DONTNEED);
}

}  // namespace flyweight
