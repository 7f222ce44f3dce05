#include "flyweight/io/mapping.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace flyweight {
namespace {

void drop_mapping(void* owner) { delete static_cast<std::shared_ptr<Mapping>*>(owner); }

}  // namespace

Mapping::Mapping(const InputFile& file)
    : bytes_(file.size_bytes()),
      data_(mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0)) {
  if (data_ == MAP_FAILED) throw_file_error(file.path(), errno);
}

Mapping::~Mapping() { munmap(data_, bytes_); }

at::Tensor Mapping::tensor(std::int64_t offset, at::IntArrayRef shape, at::ScalarType type) {
  return at::for_blob(static_cast<std::byte*>(data_) + offset, shape)
      .context(new std::shared_ptr<Mapping>(shared_from_this()), drop_mapping)
      .options(type)
      .make_tensor();
}

void Mapping::release_pages() const { madvise(data_, bytes_, MADV_DONTNEED); }

bool is_mapped(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().data_ptr().get_deleter() == drop_mapping;
}

void release_pages(const at::Tensor& tensor) {
  if (!is_mapped(tensor)) return;
  auto* data = static_cast<std::byte*>(tensor.data_ptr());
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(data) % getpagesize();
  madvise(data - into_page, tensor.nbytes() + into_page, MADV_DONTNEED);
}

}  // namespace flyweight
