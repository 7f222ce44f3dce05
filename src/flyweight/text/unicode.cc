#include "flyweight/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace flyweight::tokenizing {
namespace {

/// The character's size, or a negative number if `text` starts with none.
std::ptrdiff_t decode(std::string_view text, std::int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()), std::ssize(text),
                          &code);
}

int combining_class(std::int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Normalization form D. utf8proc's own takes quadratic time to order a long run of accents.
std::vector<std::int32_t> decomposed(std::string_view text) {
  std::vector<std::int32_t> codes;
  while (!text.empty()) {
    const Character character = first_character(text);
    std::array<std::int32_t, 4> parts{};  // no canonical decomposition is longer
    const auto count = utf8proc_decompose_char(character.code, parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.bytes);
  }
  for (auto end = codes.begin(); end != codes.end();) {
    const auto accents = std::find_if(end, codes.end(), combining_class);
    end = std::find_if_not(accents, codes.end(), combining_class);
    std::ranges::stable_sort(accents, end, {}, combining_class);
  }
  return codes;
}

std::vector<std::int32_t> composed(std::vector<std::int32_t> codes) {
  // Nothing joins this Hangul vowel to what precedes it, but older utf8proc swallows it there.
  constexpr std::int32_t kVowelOYae = 0x11A7;
  std::vector<std::int32_t> result;
  for (auto start = codes.begin(); start != codes.end();) {
    const auto end = std::find(start + 1, codes.end(), kVowelOYae);
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    const auto count = utf8proc_normalize_utf32(&*start, end - start, options);
    result.insert(result.end(), start, start + count);
    start = end;
  }
  return result;
}

}  // namespace

std::optional<std::size_t> find_invalid_utf8(std::string_view text) {
  for (std::size_t offset = 0; offset < text.size();) {
    std::int32_t code = 0;
    const std::ptrdiff_t bytes = decode(text.substr(offset), code);
    if (bytes < 0) return offset;
    offset += bytes;
  }
  return std::nullopt;
}

Character first_character(std::string_view text) {
  Character character{};
  character.bytes = decode(text, character.code);
  return character;
}

Character last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (continues_character(text[start])) --start;
  return first_character(text.substr(start));
}

void append_character(std::string& text, std::int32_t code) {
  std::array<std::uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
}

CharacterKind kind_of(std::int32_t code) {
  constexpr std::int32_t kNextLine = 0x85;
  if ((code >= '\t' && code <= '\r') || code == kNextLine) return CharacterKind::kSpace;
  switch (utf8proc_category_string(code)[0]) {
    case 'Z': return CharacterKind::kSpace;
    case 'L': return CharacterKind::kLetter;
    case 'N': return CharacterKind::kNumber;
    default: return CharacterKind::kOther;
  }
}

bool is_word_character(std::int32_t code) {
  const std::string_view category = utf8proc_category_string(code);
  const bool is_joiner = code == 0x200C || code == 0x200D;
  return category[0] == 'L' || category[0] == 'M' || category == "Nd" || category == "Nl" ||
         category == "Pc" || is_joiner;
}

std::size_t first_grapheme_bytes(std::string_view text) {
  auto [previous, bytes] = first_character(text);
  for (std::int32_t state = 0; bytes < text.size();) {
    const Character next = first_character(text.substr(bytes));
    if (utf8proc_grapheme_break_stateful(previous, next.code, &state)) break;
    previous = next.code;
    bytes += next.bytes;
  }
  return bytes;
}

std::string composed_lower_case(std::string_view text) {
  constexpr std::int32_t kDottedCapitalI = 0x130;  // the one letter that lowers to two characters
  constexpr std::int32_t kDotAbove = 0x307;
  std::string result;
  for (const std::int32_t code : composed(decomposed(text))) {
    append_character(result, utf8proc_tolower(code));
    if (code == kDottedCapitalI) append_character(result, kDotAbove);
  }
  return result;
}

}  // namespace flyweight::tokenizing
