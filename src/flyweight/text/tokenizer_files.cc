#include "flyweight/text/tokenizer_files.h"

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "flyweight/text/json_limits.h"

namespace flyweight::tokenizing {

namespace fs = std::filesystem;

void refuse(const fs::path& path, const std::string& problem) {
  throw std::invalid_argument(path.string() + " " + problem);
}

void refuse_damaged(const fs::path& path, std::string_view detail) {
  constexpr std::size_t kMostCharacters = 200;  // the detail can quote any bytes of the file
  std::string printable(detail.substr(0, kMostCharacters));
  std::ranges::replace_if(printable, [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  refuse(path, "is malformed or cut short: " + printable + ". Download it again.");
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string read_file(const fs::path& path) {
  constexpr std::uintmax_t kMostBytes = 100'000'000;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(path, error);  // fails for all but regular files
  if (error) refuse(path, "cannot be read: " + error.message() + ".");
  if (bytes > kMostBytes) {
    refuse(path, "has " + std::to_string(bytes) + " bytes, which is too many for a tokenizer: " +
                     "the limit is " + std::to_string(kMostBytes) + ".");
  }
  std::string content(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), std::ssize(content))) {
    refuse(path, "cannot be read. Check its permissions.");
  }
  if (content.starts_with(kByteOrderMark)) content.erase(0, kByteOrderMark.size());
  if (content.starts_with("version https://git-lfs")) {
    refuse(path, "is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.");
  }
  return content;
}

Json parse_object(const fs::path& path) {
  const std::string text = read_file(path);
  if (const auto excess = json_excess(text)) refuse(path, *excess);
  Json parsed = Json::parse(text);
  if (!parsed.is_object()) refuse_damaged(path, "it is not a JSON object");
  return parsed;
}

}  // namespace flyweight::tokenizing
