// What CLIP's and T5's tokenizers share: added tokens, the start and end, cutting and padding.
#pragma once

#include "flyweight/text/tokenizer.h"
#include "flyweight/text/tokenizer_settings.h"

namespace flyweight::tokenizing {

/// How the text between added tokens becomes ids. All text is valid UTF-8.
class SubwordModel {
 public:
  virtual ~SubwordModel() = default;
  [[nodiscard]] virtual std::string normalize(std::string_view text) const = 0;
  virtual void append_ids(std::string_view normalized, std::vector<std::int64_t>& ids) const = 0;
  [[nodiscard]] virtual std::optional<std::int64_t> find(const std::string& token) const = 0;
  [[nodiscard]] virtual std::int64_t size() const = 0;
};

/// `settings` must give the roles eos_token and pad_token, and bos_token if `marks_start`.
std::unique_ptr<Tokenizer> make_tokenizer(std::unique_ptr<SubwordModel> model,
                                          const TokenizerSettings& settings, bool marks_start);

}  // namespace flyweight::tokenizing
