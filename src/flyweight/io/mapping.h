#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "flyweight/io/file.h"

namespace flyweight {

/// A whole file, open and mapped read-only. It lives as long as any tensor made from it.
class Mapping {
 public:
  explicit Mapping(const std::filesystem::path& path);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] const InputFile& file() const { return file_; }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }

  /// Whether the system has the page at `offset` in its cache.
  [[nodiscard]] bool is_cached(std::int64_t offset) const;

  void release_pages() const;

 private:
  InputFile file_;
  void* data_ = nullptr;
};

struct FileRange {
  std::shared_ptr<Mapping> mapping;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// A tensor that lies in a file: in one range, unless it joins several tensors of the file.
struct FileTensor {
  std::vector<FileRange> ranges;
  at::ScalarType type = at::kByte;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::int64_t bytes() const;

  /// Of a tensor that has one range.
  [[nodiscard]] FileTensor rows(std::int64_t first, std::int64_t count) const;

  /// Throws if its file has been written to since it was opened.
  void require_unchanged() const;

  /// In memory of its own, read in one request a range.
  [[nodiscard]] at::Tensor read() const;

  /// The same, but as far into a cache line as `map` and `stream` put it. The last bits of torch's
  /// products depend on that.
  [[nodiscard]] at::Tensor read_in_place_of_map() const;

  /// A view of the file, which a write would crash on; or a copy, if it is unaligned or in pieces.
  [[nodiscard]] at::Tensor map() const;

  /// The size of the buffer that `stream` needs.
  [[nodiscard]] std::int64_t stream_bytes() const;

  /// A view of `buffer`, which starts on a page. What the system has not cached is read past its
  /// cache, which costs no processor time and displaces nothing.
  [[nodiscard]] at::Tensor stream(std::span<std::byte> buffer) const;
};

/// Takes a mapped tensor's pages out of the process's memory; reading it brings them back.
/// Does nothing to other tensors.
void release_pages(const at::Tensor& tensor);

/// Whether the tensor's memory is a Mapping's.
bool is_mapped(const at::Tensor& tensor);

}  // namespace flyweight
