#include "flyweight/memory/size.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <charconv>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <optional>
#include <regex>

#include "flyweight/io/text.h"

namespace flyweight {
namespace {

namespace fs = std::filesystem;

/// The number after `label` in a file of labels and numbers, or its first word if `label` is empty.
std::optional<std::int64_t> number_in(const fs::path& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct ControlGroupFiles {
  std::string_view controllers;  ///< as /proc/self/cgroup lists them
  std::string_view root, limit, usage, active_cache, inactive_cache;
};

constexpr std::array<ControlGroupFiles, 2> kControlGroupVersions{{
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file", "inactive_file"},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file", "total_inactive_file"},
}};

std::int64_t room_in_group(const fs::path& group, const ControlGroupFiles& files) {
  const std::optional<std::int64_t> limit = number_in(group / files.limit);
  if (!limit) return INT64_MAX;
  const std::int64_t cache = number_in(group / "memory.stat", files.active_cache).value_or(0) +
                             number_in(group / "memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::max<std::int64_t>(0, number_in(group / files.usage).value_or(0) - cache);
}

}  // namespace

std::int64_t parse_size(std::string_view text) {
  constexpr std::size_t kMostCharacters = 64;
  static const std::regex form(R"(\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(b|ib)?|b|bytes)?\s*)");
  const std::string lower = lower_case(std::string(text));
  std::smatch parts;
  TORCH_CHECK_VALUE(lower.size() <= kMostCharacters && std::regex_match(lower, parts, form), "'",
                    text.substr(0, kMostCharacters),
                    "' is not a size. Write one such as 6GiB, 1.5GB or 512M.");
  double bytes = 0;
  std::from_chars(&*parts[1].first, &*parts[1].first + parts[1].length(), bytes);
  if (parts[2].matched)
    bytes *=
        std::pow(parts[3] == "b" ? 1000 : 1024, std::string_view("kmgt").find(*parts[2].first) + 1);
  TORCH_CHECK_VALUE(bytes < 0x1p60, "'", text, "' is more memory than there can be.");
  return std::llround(bytes);
}

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;  // the second number
  return pages * getpagesize();
}

std::int64_t available_ram_bytes() {
  std::int64_t room = number_in("/proc/meminfo", "MemAvailable:").value() * 1024;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const ControlGroupFiles& files : kControlGroupVersions) {
      const std::size_t found = line.find(files.controllers);
      if (found == std::string::npos) continue;
      // Each enclosing group limits it too.
      fs::path group = files.root;
      room = std::min(room, room_in_group(group, files));
      for (const fs::path& level :
           fs::path(line.substr(found + files.controllers.size())).relative_path()) {
        room = std::min(room, room_in_group(group /= level, files));
      }
    }
  }
  return std::max<std::int64_t>(room, 0);
}

}  // namespace flyweight
