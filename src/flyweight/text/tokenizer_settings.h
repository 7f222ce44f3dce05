// What a folder says about a tokenizer besides its vocabulary.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flyweight/text/tokenizer_files.h"

namespace flyweight::tokenizing {

/// Text that is one token wherever it is written.
struct AddedToken {
  std::string content;
  bool normalized = false;   ///< looked for in the normalized prompt, not in the raw one
  bool single_word = false;  ///< not looked for inside words
  bool strips_left = false;  ///< takes the spaces before it
  bool strips_right = false;
};

using TokensByRole = std::map<std::string, AddedToken>;  ///< by "eos_token" and the like

struct TokenizerSettings {
  std::map<std::int64_t, AddedToken> added;  ///< by the id in the file, which only orders them
  TokensByRole roles;
  std::optional<std::vector<AddedToken>> extras;  ///< special tokens without a role
  std::int64_t sentinel_count = 100;              ///< T5's <extra_id_N>
  std::optional<std::int64_t> most_tokens;
};

/// The added tokens that a tokenizer.json lists.
std::map<std::int64_t, AddedToken> added_tokens_in(const Json& tokenizer);

/// Reads those of tokenizer_config.json, special_tokens_map.json and added_tokens.json that exist,
/// with the precedence they have in transformers. `listed` is from `added_tokens_in`.
TokenizerSettings read_settings(const std::filesystem::path& folder, TokensByRole default_roles,
                                const std::map<std::int64_t, AddedToken>& listed);

}  // namespace flyweight::tokenizing
