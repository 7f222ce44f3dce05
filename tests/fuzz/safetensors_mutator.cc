// Nearly every change of a byte breaks a safetensors file's JSON or its offsets. So most mutations
// change one tensor or one metadata value, and then lay the file out again.

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

using Json = nlohmann::json;
using Random = std::minstd_rand;

constexpr std::size_t kLengthBytes = 8;
constexpr std::array<std::pair<std::string_view, std::uint64_t>, 14> kTypes{{
    {"F64", 8},
    {"F32", 4},
    {"F16", 2},
    {"BF16", 2},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"F8_E4M3FNUZ", 1},
    {"F8_E8M0", 1},
    {"I64", 8},
    {"I8", 1},
    {"U8", 1},
    {"U16", 2},
    {"BOOL", 1},
    {"C64", 8},
}};
constexpr std::array<std::uint64_t, 14> kSizes{0,  1,  1,  2,  3,  4,   4,
                                               12, 16, 17, 32, 64, 256, 1ULL << 40};

std::string mutated(std::string text) {
  const std::size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(text.data()), size, text.size()));
  return text;
}

void mutate_shape(Json& shape, Random& random) {
  const std::uint64_t size = kSizes[random() % kSizes.size()];
  const auto choice = random() % 4;
  if (shape.empty() || choice == 0) {
    shape.push_back(size);
  } else if (choice == 1) {
    shape.erase(random() % shape.size());
  } else {
    shape.at(random() % shape.size()) = size;
  }
}

/// Each entry holds its bytes under "data" meanwhile.
void mutate_entry(Json& header, Random& random) {
  const auto pick = [&](Json& object) {
    return std::next(object.begin(), static_cast<std::ptrdiff_t>(random() % object.size()));
  };
  const auto entry = pick(header);
  if (entry.key() == "__metadata__") {
    if (entry->empty()) return;
    const auto value = pick(*entry);
    *value = mutated(value->get<std::string>());
    return;
  }
  switch (random() % 8) {
    case 0: header.erase(entry); break;
    case 1: header[mutated(entry.key())] = *entry; break;
    case 2: {
      const std::string name = mutated(entry.key());
      Json moved = std::move(*entry);
      header.erase(entry);
      header[name] = std::move(moved);
      break;
    }
    case 3: entry->at("dtype") = kTypes[random() % kTypes.size()].first; break;
    case 4: {
      const std::string data = mutated(entry->at("data"));
      if (entry.key().ends_with("comfy_quant")) entry->at("shape") = {data.size()};
      entry->at("data") = data;
      break;
    }
    default: mutate_shape(entry->at("shape"), random);
  }
}

std::optional<std::string> laid_out(Json& header, std::size_t most) {
  std::string data;
  for (auto& [name, entry] : header.get_ref<Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const auto* type = std::ranges::find(kTypes, entry.at("dtype").get<std::string>(),
                                         [](const auto& row) { return row.first; });
    if (type == kTypes.end()) return std::nullopt;
    std::uint64_t bytes = type->second;
    for (const Json& size : entry.at("shape")) {
      if (!size.is_number_unsigned()) return std::nullopt;
      bytes *= size.get<std::uint64_t>();
    }
    if (bytes > most) return std::nullopt;
    entry["data_offsets"] = {data.size(), data.size() + bytes};
    const std::size_t end = data.size() + bytes;
    data += entry.at("data").get<std::string>();
    data.resize(end, '\x38');
    entry.erase("data");
  }
  const std::string text = header.dump();
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text + data;
}

std::optional<std::string> mutated_file(std::string_view file, std::size_t most, Random& random) {
  std::uint64_t length = 0;
  if (file.size() < kLengthBytes) return std::nullopt;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > file.size() - kLengthBytes) return std::nullopt;
  const std::string_view data = file.substr(kLengthBytes + length);
  try {
    Json header = Json::parse(file.substr(kLengthBytes, length));
    for (auto& [name, entry] : header.get_ref<Json::object_t&>()) {
      if (name == "__metadata__") continue;
      const Json& range = entry.at("data_offsets");
      if (!range.at(0).is_number_unsigned() || !range.at(1).is_number_unsigned())
        return std::nullopt;
      const auto first = range[0].get<std::size_t>();
      entry["data"] =
          data.substr(std::min(first, data.size()), range[1].get<std::size_t>() - first);
    }
    for (auto count = 1 + random() % 2; count > 0 && !header.empty(); --count) {
      mutate_entry(header, random);
    }
    return laid_out(header, most);
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  Random random(seed);
  if (random() % 4 != 0) {
    const auto file = mutated_file({reinterpret_cast<const char*>(data), size}, most, random);
    if (file && file->size() <= most) {
      std::ranges::copy(*file, data);
      return file->size();
    }
  }
  return LLVMFuzzerMutate(data, size, most);
}
