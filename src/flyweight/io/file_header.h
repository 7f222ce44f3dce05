// What the header of a safetensors or GGUF file says.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flyweight/quant/weight.h"

namespace flyweight {

constexpr std::int64_t kMostHeaderBytes = 100'000'000;
constexpr std::int64_t kMostTensors = 200'000;
constexpr std::size_t kMostRank = 16;

using Metadata = std::map<std::string, std::string>;

/// Where one tensor lies in a file.
struct TensorRecord {
  std::string type_name;               ///< as in the file, such as "F8_E4M3"
  std::optional<at::ScalarType> type;  ///< nullopt for types under a byte wide
  std::vector<std::int64_t> shape;
  std::int64_t offset = 0;  ///< from the start of the file
  std::int64_t bytes = 0;
  std::optional<Layout> blocks = std::nullopt;  ///< what it stands for, if it is GGUF's blocks
};

struct FileHeader {
  std::map<std::string, TensorRecord> tensors;
  Metadata metadata;
};

/// Names and records, by offset.
inline auto in_file_order(const FileHeader& header) {
  std::vector<std::pair<std::string_view, const TensorRecord*>> order;
  order.reserve(header.tensors.size());
  for (const auto& [name, record] : header.tensors) order.emplace_back(name, &record);
  std::ranges::sort(order, {}, [](const auto& entry) {
    return std::pair(entry.second->offset, entry.second->bytes);
  });
  return order;
}

}  // namespace flyweight
