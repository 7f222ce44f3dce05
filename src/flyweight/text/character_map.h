#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace flyweight::tokenizing {

/// SentencePiece's "precompiled charsmap": its normalization, as a table of replacements.
///
/// The bytes are the size of a trie (32 bits), the trie as a darts-clone double array, and then
/// the replacements, each ended by a zero.
class CharacterMap {
 public:
  /// An empty map changes nothing. `source` is named in errors.
  CharacterMap(std::filesystem::path source, std::string_view bytes);

  /// Applies the map as the tokenizers library does, which is not quite as SentencePiece does.
  [[nodiscard]] std::string apply(std::string_view text) const;

 private:
  /// The replacement for the shortest key that starts `text`.
  [[nodiscard]] std::optional<std::string_view> find(std::string_view text) const;
  [[nodiscard]] std::uint32_t unit_at(std::size_t place) const;
  [[nodiscard]] std::string_view replacement_at(std::size_t offset) const;
  void require(bool is_sound) const;

  std::filesystem::path source_;
  std::vector<std::uint32_t> units_;
  std::string replacements_;
};

}  // namespace flyweight::tokenizing
