// What the tokenizers need to know about characters. Except for `find_invalid_utf8`, these
// functions take valid UTF-8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace flyweight::tokenizing {

struct Character {
  std::int32_t code;
  std::size_t bytes;
};

enum class CharacterKind : std::uint8_t { kSpace, kLetter, kNumber, kOther };

/// The offset of the first byte that is not part of a character.
std::optional<std::size_t> find_invalid_utf8(std::string_view text);

inline bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

/// `text` must not be empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);

void append_character(std::string& text, std::int32_t code);

CharacterKind kind_of(std::int32_t code);

inline bool is_space(std::int32_t code) { return kind_of(code) == CharacterKind::kSpace; }

/// What `\w` matches.
bool is_word_character(std::int32_t code);

/// The size of what a reader sees as the first character: a letter with its accents, say.
std::size_t first_grapheme_bytes(std::string_view text);

/// Normalization form C, then each character in lower case without regard to its neighbours.
std::string composed_lower_case(std::string_view text);

}  // namespace flyweight::tokenizing
