// Reads the files of a tokenizer's folder, with errors that name them.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace flyweight::tokenizing {

using Json = nlohmann::json;

/// Throws "<path> <problem>".
[[noreturn]] void refuse(const std::filesystem::path& path, const std::string& problem);

[[noreturn]] void refuse_damaged(const std::filesystem::path& path, std::string_view detail);

/// Also true of a broken link, which is better reported than passed over.
bool is_present(const std::filesystem::path& path);

/// The content, without any byte order mark.
std::string read_file(const std::filesystem::path& path);

Json parse_object(const std::filesystem::path& path);

/// Calls `read` with the file's JSON object. A member that is missing or has the wrong type
/// becomes an error that names the file.
template <class Read>
auto read_object(const std::filesystem::path& path, const Read& read) {
  try {
    return read(parse_object(path));
  } catch (const Json::exception& error) {
    const std::string_view detail = error.what();
    refuse_damaged(path, detail.substr(detail.find("] ") + 2));
  }
}

}  // namespace flyweight::tokenizing
