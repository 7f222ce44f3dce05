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

  /// Writes the next elements of a tensor, or all of them.
  void append(const std::string& name, const at::Tensor& elements);
  void commit();

 private:
  ReplacementFile file_;
  std::map<std::string, TensorRecord> unwritten_;  ///< what is left of each
};

}  // namespace flyweight
