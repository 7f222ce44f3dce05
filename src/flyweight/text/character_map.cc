#include "flyweight/text/character_map.h"

#include <cstring>

#include "flyweight/text/tokenizer_files.h"
#include "flyweight/text/unicode.h"

namespace flyweight::tokenizing {
namespace {

// A unit of the double array is a value, if its top bit is set, and otherwise a node.
constexpr std::uint32_t kIsValue = 1U << 31;
constexpr std::uint32_t kLabel = kIsValue | 0xFF;
constexpr std::uint32_t kEndsKey = 1U << 8;
constexpr std::uint32_t kWideOffset = 1U << 9;

std::uint32_t offset_of(std::uint32_t unit) { return unit >> 10 << (unit & kWideOffset ? 8 : 0); }

}  // namespace

CharacterMap::CharacterMap(std::filesystem::path source, std::string_view bytes)
    : source_(std::move(source)) {
  if (bytes.empty()) return;
  std::uint32_t trie_bytes = 0;
  require(bytes.size() >= sizeof trie_bytes);
  std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  bytes.remove_prefix(sizeof trie_bytes);
  require(trie_bytes > 0 && trie_bytes <= bytes.size() && trie_bytes % sizeof(std::uint32_t) == 0);
  units_.resize(trie_bytes / sizeof(std::uint32_t));
  std::memcpy(units_.data(), bytes.data(), trie_bytes);
  replacements_ = bytes.substr(trie_bytes);
  require(!find_invalid_utf8(replacements_));
}

std::string CharacterMap::apply(std::string_view text) const {
  constexpr std::size_t kMostBytesTakenWhole = 5;
  if (units_.empty()) return std::string(text);
  std::string result;
  while (!text.empty()) {
    std::string_view grapheme = text.substr(0, first_grapheme_bytes(text));
    text.remove_prefix(grapheme.size());
    if (const auto whole =
            grapheme.size() <= kMostBytesTakenWhole ? find(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, first_character(grapheme).bytes);
      result += find(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }
  return result;
}

std::optional<std::string_view> CharacterMap::find(std::string_view text) const {
  std::size_t place = offset_of(unit_at(0));
  for (const std::uint8_t byte : text) {
    place ^= byte;
    const std::uint32_t unit = unit_at(place);
    if (byte == 0 || (unit & kLabel) != byte) break;
    place ^= offset_of(unit);
    if (unit & kEndsKey) return replacement_at(unit_at(place) & ~kIsValue);
  }
  return std::nullopt;
}

std::uint32_t CharacterMap::unit_at(std::size_t place) const {
  require(place < units_.size());
  return units_[place];
}

std::string_view CharacterMap::replacement_at(std::size_t offset) const {
  constexpr std::size_t kMostBytes = 256;  // Unicode's longest has 33; this bounds the growth
  require(offset < replacements_.size() && !continues_character(replacements_[offset]));
  const std::string_view rest = std::string_view(replacements_).substr(offset, kMostBytes);
  const std::size_t end = rest.find('\0');
  require(end != std::string_view::npos);
  return rest.substr(0, end);
}

void CharacterMap::require(bool is_sound) const {
  if (!is_sound) refuse_damaged(source_, "its precompiled_charsmap is not valid");
}

}  // namespace flyweight::tokenizing
