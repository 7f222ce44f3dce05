#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flyweight/io/file.h"

namespace flyweight {

using Metadata = std::map<std::string, std::string>;

/// Where one tensor lies in a safetensors file.
struct TensorRecord {
  std::string type_name;               ///< as in the file, such as "F8_E4M3"
  std::optional<at::ScalarType> type;  ///< nullopt for types under a byte wide
  std::vector<std::int64_t> shape;
  std::int64_t offset = 0;  ///< from the start of the file
  std::int64_t bytes = 0;
};

struct SafetensorsHeader {
  std::map<std::string, TensorRecord> tensors;
  Metadata metadata;
};

/// Reads the header and checks it against the file. Bytes after the last tensor are allowed.
SafetensorsHeader read_safetensors_header(const InputFile& file);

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

  void write(const std::string& name, const at::Tensor& tensor);
  void commit();

 private:
  ReplacementFile file_;
  std::map<std::string, TensorRecord> unwritten_;
};

}  // namespace flyweight
