// Prompts to token ids, equal to those of transformers. Bad files and bad text throw
// std::invalid_argument.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace flyweight {

struct Tokens {
  std::vector<std::int64_t> ids;  ///< padded or cut to the length asked for, with special tokens
  std::int64_t dropped = 0;       ///< how many tokens were cut off
};

/// Never changes once read, so threads may share one.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// `text` is UTF-8. Special tokens written in it, such as "</s>", count as those tokens.
  [[nodiscard]] virtual Tokens encode(std::string_view text, std::int64_t length) const = 0;

  /// `model_max_length`, if the folder gives a real one.
  [[nodiscard]] virtual std::optional<std::int64_t> most_tokens() const = 0;
};

/// Reads tokenizer.json, or else vocab.json and merges.txt.
std::unique_ptr<Tokenizer> read_clip_tokenizer(const std::filesystem::path& folder);

/// Reads tokenizer.json, or else spiece.model.
std::unique_ptr<Tokenizer> read_t5_tokenizer(const std::filesystem::path& folder);

}  // namespace flyweight
