#pragma once

#include <ATen/core/Tensor.h>

#include "flyweight/io/file.h"
#include "flyweight/io/file_header.h"

namespace flyweight {

/// Reads the header and checks it against the file. Bytes after the last tensor are allowed.
FileHeader read_safetensors_header(const InputFile& file);

struct TensorDeclaration {
  std::string name;
  at::ScalarType type;
  std::vector<std::int64_t> shape;
};

/// Writes tensors one at a time, in any order. `path` changes only on `commit`.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorDeclaration> tensors,
                    const Metadata& metadata);

  /// Writes a tensor, or its elements from `first` on. Threads may write at the same time.
  void write(const std::string& name, const at::Tensor& elements, std::int64_t first = 0);
  void commit();

 private:
  struct Place {
    TensorRecord record;
    std::atomic<std::int64_t> written_bytes = 0;
  };

  ReplacementFile file_;
  std::map<std::string, Place> places_;
};

}  // namespace flyweight
