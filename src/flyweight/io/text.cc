#include "flyweight/io/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

namespace flyweight {
namespace {

/// Removes one character from the front. It is negative if the bytes there are not UTF-8.
std::pair<std::int32_t, std::string_view> take_character(std::string_view& text) {
  std::int32_t character = -1;
  const auto bytes = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()),
                                      std::ssize(text), &character);
  const std::string_view taken = text.substr(0, bytes > 0 ? bytes : 1);
  text.remove_prefix(taken.size());
  return {character, taken};
}

}  // namespace

std::string lower_case(std::string text) {
  for (char& c : text) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return text;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (take_character(text).first < 0) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [character, bytes] = take_character(text);
    const bool is_control = character < 0 || utf8proc_category(character) == UTF8PROC_CATEGORY_CC;
    result += is_control && character != '\n' ? "?" : bytes;
  }
  return result;
}

std::pair<std::string, std::string> split_last(const std::string& name) {
  const std::size_t start = name.rfind('.') + 1;  // 0 if there is no dot
  return {name.substr(0, start), name.substr(start)};
}

std::string some_of(std::span<const std::string> names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 3);
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) text += (i == 0 ? "" : ", ") + names[i];
  if (shown < names.size()) text += " and " + std::to_string(names.size() - shown) + " more";
  return text;
}

std::string size_text(std::int64_t size_bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto bytes = static_cast<double>(size_bytes);
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << bytes << ' ' << kUnits[unit];
  return text.str();
}

std::optional<std::string> without_prefix(std::string_view text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  return std::string(text.substr(prefix.size()));
}

std::optional<std::string> without_suffix(std::string_view text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return std::nullopt;
  return std::string(text.substr(0, text.size() - suffix.size()));
}

}  // namespace flyweight
