#pragma once

#include <memory>
#include <set>

#include "flyweight/io/file_header.h"
#include "flyweight/io/mapping.h"

namespace flyweight {

/// The tensors of one safetensors or GGUF file, or of a set of shards. Opening reads only headers.
class Checkpoint {
 public:
  /// `path` is a file, a shard index, or a folder that holds one of them.
  explicit Checkpoint(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const std::map<std::string, TensorRecord>& records() const { return records_; }

  [[nodiscard]] bool is_gguf() const;

  /// The path and the metadata of each of its files.
  [[nodiscard]] std::map<std::filesystem::path, Metadata> files() const;

  /// Throws for a type that torch lacks.
  [[nodiscard]] at::ScalarType type_of(const std::string& name) const;

  [[nodiscard]] FileTensor locate(const std::string& name) const;
  [[nodiscard]] at::Tensor read(const std::string& name) const { return locate(name).read(); }
  [[nodiscard]] at::Tensor map(const std::string& name) const { return locate(name).map(); }

  /// Every tensor, read by all threads into one allocation that they share. `prepare` is called on
  /// each by the thread that read it, while it is in cache, and its result is what is returned.
  [[nodiscard]] std::map<std::string, at::Tensor> read_all(
      const std::function<at::Tensor(const std::string& name, const at::Tensor&)>& prepare) const;

  /// Takes every page that has been read through `map` out of the process's memory.
  void release_all_pages() const;

 private:
  struct Shard {
    explicit Shard(const std::filesystem::path& path);

    std::shared_ptr<Mapping> mapping;
    bool is_gguf;
    FileHeader header;
  };

  void open_shards(const std::filesystem::path& index);
  void adopt(const std::string& name, const std::shared_ptr<Shard>& shard);

  std::filesystem::path path_;
  Metadata metadata_;
  std::map<std::string, TensorRecord> records_;
  std::map<std::string, std::shared_ptr<Shard>> shard_of_;
  std::set<std::shared_ptr<Shard>> shards_;
};

}  // namespace flyweight
