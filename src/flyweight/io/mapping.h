#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "flyweight/io/file.h"

namespace flyweight {

/// A whole file, mapped read-only. It lives as long as any tensor made from it.
class Mapping : public std::enable_shared_from_this<Mapping> {
 public:
  explicit Mapping(const InputFile& file);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  /// A tensor over the bytes at `offset`. Writing to it is a segmentation fault.
  at::Tensor tensor(std::int64_t offset, at::IntArrayRef shape, at::ScalarType type);

  void release_pages() const;

 private:
  std::size_t bytes_;
  void* data_;
};

/// Takes a mapped tensor's pages out of the process's memory; reading it brings them back.
/// Does nothing to other tensors.
void release_pages(const at::Tensor& tensor);

/// Whether the tensor's memory is a Mapping's.
bool is_mapped(const at::Tensor& tensor);

}  // namespace flyweight
