#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace flyweight {

using Json = nlohmann::json;

/// The text of a configuration or index file, in UTF-8 even if it was saved as UTF-16.
std::string read_small_file(const std::filesystem::path& path);

void require_within_limits(std::string_view text, std::string_view what);

[[noreturn]] void throw_malformed(std::string_view what, const Json::exception& error);

/// Calls `read` with the parsed text. Bad syntax, and a member that is missing or has the wrong
/// type, become a ValueError that starts with `what`.
template <class JsonType = Json, class Read>
auto read_json(std::string_view text, std::string_view what, const Read& read) {
  try {
    require_within_limits(text, what);
    return read(JsonType::parse(text));
  } catch (const Json::exception& error) {
    throw_malformed(what, error);
  }
}

}  // namespace flyweight
