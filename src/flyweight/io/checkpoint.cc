#include "flyweight/io/checkpoint.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "flyweight/io/folders.h"
#include "flyweight/io/gguf.h"
#include "flyweight/io/json.h"
#include "flyweight/io/safetensors.h"
#include "flyweight/io/text.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {

namespace fs = std::filesystem;

namespace {

/// The file's size does not bound an empty tensor's other dimensions, and work is done by the row.
constexpr std::int64_t kMostEmptyExtent = 1 << 24;

std::int64_t extent_of(at::IntArrayRef shape) {
  std::int64_t extent = 1;
  for (const std::int64_t size : shape) extent *= std::max<std::int64_t>(size, 1);
  return extent;
}

}  // namespace

Checkpoint::Shard::Shard(const fs::path& path)
    : mapping(std::make_shared<Mapping>(path)),
      is_gguf(flyweight::is_gguf(mapping->file())),
      header(is_gguf ? read_gguf_header(*mapping) : read_safetensors_header(mapping->file())) {}

Checkpoint::Checkpoint(const fs::path& path) : path_(checkpoint_at(path)) {
  if (lower_case(path_.extension().string()) == ".json") {
    open_shards(path_);
    return;
  }
  const auto shard = std::make_shared<Shard>(path_);
  metadata_ = shard->header.metadata;
  for (const auto& [name, record] : shard->header.tensors) adopt(name, shard);
}

void Checkpoint::open_shards(const fs::path& index) {
  const auto shard_names =
      read_json(read_small_file(index), "The shard index " + index.string(), [](const Json& json) {
        return json.at("weight_map").get<std::map<std::string, std::string>>();
      });
  std::map<std::string, std::shared_ptr<Shard>> shards;
  for (const auto& [name, shard_name] : shard_names) {
    std::shared_ptr<Shard>& shard = shards[shard_name];
    if (!shard) {
      TORCH_CHECK_VALUE(
          fs::path(shard_name).filename() == shard_name &&
              shard_name.find_first_of(std::string_view("\\\0", 2)) == std::string::npos &&
              shard_name.find_first_not_of('.') != std::string::npos,
          index.string(), " names the shard '", shard_name, "', which is not a file beside it.");
      if (!fs::exists(index.parent_path() / shard_name)) {
        throw_file_error(index.parent_path() / shard_name, ENOENT,
                         "This shard is missing, and " + index.filename().string() +
                             " names it. Download it into that folder");
      }
      shard = std::make_shared<Shard>(index.parent_path() / shard_name);
      metadata_.insert(shard->header.metadata.begin(), shard->header.metadata.end());
    }
    TORCH_CHECK_VALUE(shard->header.tensors.contains(name), index.string(), " puts ", name, " in ",
                      shard_name, ", which does not hold it.");
    adopt(name, shard);
  }
  // A scale that the index forgets still belongs to its weight.
  for (const auto& [shard_name, shard] : shards) {
    for (const auto& [name, record] : shard->header.tensors) adopt(name, shard);
  }
}

void Checkpoint::adopt(const std::string& name, const std::shared_ptr<Shard>& shard) {
  const TensorRecord& record = shard->header.tensors.at(name);
  TORCH_CHECK_VALUE(
      record.bytes > 0 ||
          extent_of(record.blocks ? record.blocks->shape : at::IntArrayRef(record.shape)) <=
              kMostEmptyExtent,
      "In ", path_.string(), ", ", name, " has an impossible shape. The file is damaged.");
  records_.emplace(name, record);
  TORCH_CHECK_VALUE(records_.size() <= kMostTensors, path_.string(),
                    " has too many tensors: the limit is ", kMostTensors, ".");
  shard_of_.emplace(name, shard);
  shards_.insert(shard);
}

std::map<fs::path, Metadata> Checkpoint::files() const {
  std::map<fs::path, Metadata> found;
  for (const auto& shard : shards_) found[shard->mapping->file().path()] = shard->header.metadata;
  return found;
}

bool Checkpoint::is_gguf() const { return std::ranges::any_of(shards_, &Shard::is_gguf); }

void Checkpoint::release_all_pages() const {
  for (const auto& shard : shards_) shard->mapping->release_pages();
}

at::ScalarType Checkpoint::type_of(const std::string& name) const {
  const TensorRecord& record = records_.at(name);
  TORCH_CHECK_VALUE(record.type, "In ", path_.string(), ", ", name, " is ", record.type_name,
                    ", which Flyweight does not read.");
  return *record.type;
}

FileTensor Checkpoint::locate(const std::string& name) const {
  const TensorRecord& record = records_.at(name);
  return {
      {{shard_of_.at(name)->mapping, record.offset, record.bytes}}, type_of(name), record.shape};
}

std::map<std::string, at::Tensor> Checkpoint::read_all(
    const std::function<at::Tensor(const std::string& name, const at::Tensor&)>& prepare) const {
  std::int64_t total_bytes = 0;
  for (const auto& [name, record] : records_)
    total_bytes += kernels::round_up(record.bytes, kCacheLineBytes);
  const at::Tensor slab = weight_storage({total_bytes}, at::kByte);
  auto* next = static_cast<std::byte*>(slab.data_ptr());
  std::map<std::string, at::Tensor> tensors;
  std::vector<std::pair<std::string, std::span<std::byte>>> reads;
  for (const auto& [name, record] : records_) {
    // Not views, or pickling one would write the whole slab.
    tensors[name] = at::from_blob(next, record.shape, [slab](void*) {}, type_of(name));
    reads.emplace_back(name, std::span(next, record.bytes));
    next += kernels::round_up(record.bytes, kCacheLineBytes);
  }
  run_tasks(std::ssize(reads), [&](std::int64_t i) {
    const auto& [name, target] = reads[i];
    shard_of_.at(name)->mapping->file().read(records_.at(name).offset, target);
    tensors.at(name) = prepare(name, tensors.at(name));
  });
  return tensors;
}

}  // namespace flyweight
