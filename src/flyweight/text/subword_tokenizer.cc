#include "flyweight/text/subword_tokenizer.h"

#include <stdexcept>

#include "flyweight/text/prefix_table.h"
#include "flyweight/text/unicode.h"

namespace flyweight::tokenizing {
namespace {

using AddedById = std::vector<std::pair<std::int64_t, AddedToken>>;

class AddedTokenFinder {
 public:
  AddedTokenFinder() = default;

  explicit AddedTokenFinder(AddedById tokens) : tokens_(std::move(tokens)) {
    std::vector<std::string> contents;
    contents.reserve(tokens_.size());
    for (const auto& [id, token] : tokens_) contents.push_back(token.content);
    table_ = PrefixTable(std::move(contents));
  }

  /// Appends the ids of the tokens in `text`, and calls `between` with the text around them.
  template <class Between>
  void split(std::string_view text, std::vector<std::int64_t>& ids, const Between& between) const {
    std::size_t done = 0;
    for (std::size_t next = 0; next < text.size();) {
      const PrefixTable::Entry* longest = nullptr;
      table_.for_each_prefix(text.substr(next), [&](const auto& entry) { longest = &entry; });
      const std::size_t start = next;
      next += longest ? longest->key.size() : 1;
      if (!longest) continue;
      const auto& [id, token] = tokens_[longest->index];
      if (token.single_word && touches_word(text.substr(0, start), text.substr(next))) continue;

      std::string_view before = text.substr(done, start - done);
      while (token.strips_left && !before.empty() && is_space(last_character(before).code)) {
        before.remove_suffix(last_character(before).bytes);
      }
      while (token.strips_right && next < text.size()) {
        const Character character = first_character(text.substr(next));
        if (!is_space(character.code)) break;
        next += character.bytes;
      }
      between(before);
      ids.push_back(id);
      done = next;
    }
    between(text.substr(done));
  }

 private:
  static bool touches_word(std::string_view before, std::string_view after) {
    return (!before.empty() && is_word_character(last_character(before).code)) ||
           (!after.empty() && is_word_character(first_character(after).code));
  }

  AddedById tokens_;
  PrefixTable table_;
};

/// Each token once, in the order in which transformers numbers those that the vocabulary lacks.
/// A token with several roles has the options of the last, unless it is listed as added.
std::vector<AddedToken> all_added_tokens(const TokenizerSettings& settings) {
  std::vector<AddedToken> tokens;
  std::map<std::string, std::size_t> places;
  std::size_t listed_count = 0;
  const auto add = [&](const AddedToken& token) {
    const auto [found, is_new] = places.emplace(token.content, tokens.size());
    if (is_new) tokens.emplace_back();
    if (found->second >= listed_count) tokens[found->second] = token;
  };
  for (const auto& [id, token] : settings.added) add(token);
  listed_count = tokens.size();
  TokensByRole roles = settings.roles;
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token"}) {
    if (const auto entry = roles.extract(role)) add(entry.mapped());
  }
  for (const auto& [role, token] : roles) add(token);
  if (settings.extras) std::ranges::for_each(*settings.extras, add);
  return tokens;
}

class SubwordTokenizer final : public Tokenizer {
 public:
  SubwordTokenizer(std::unique_ptr<SubwordModel> model, const TokenizerSettings& settings,
                   bool marks_start)
      : model_(std::move(model)), most_tokens_(settings.most_tokens) {
    std::int64_t next_id = model_->size();
    std::map<std::string, std::int64_t> ids;
    AddedById raw;
    AddedById normalized;
    for (AddedToken& token : all_added_tokens(settings)) {
      const std::optional<std::int64_t> known = model_->find(token.content);
      const std::int64_t id = ids[token.content] = known ? *known : next_id++;
      if (token.normalized) token.content = model_->normalize(token.content);
      (token.normalized ? normalized : raw).emplace_back(id, token);
    }
    raw_tokens_ = AddedTokenFinder(std::move(raw));
    normalized_tokens_ = AddedTokenFinder(std::move(normalized));
    if (marks_start) start_ = {ids.at(settings.roles.at("bos_token").content)};
    end_ = ids.at(settings.roles.at("eos_token").content);
    padding_ = ids.at(settings.roles.at("pad_token").content);
  }

  [[nodiscard]] Tokens encode(std::string_view text, std::int64_t length) const override {
    require_length(length);
    if (const auto offset = find_invalid_utf8(text)) {
      throw std::invalid_argument("The prompt is not valid UTF-8 at byte " +
                                  std::to_string(*offset) + ". Convert it to UTF-8 first.");
    }
    std::vector<std::int64_t> ids = start_;
    raw_tokens_.split(text, ids, [&](std::string_view raw) {
      normalized_tokens_.split(model_->normalize(raw), ids,
                               [&](std::string_view plain) { model_->append_ids(plain, ids); });
    });
    const std::int64_t dropped = std::max<std::int64_t>(0, std::ssize(ids) + 1 - length);
    ids.resize(ids.size() - dropped);
    ids.push_back(end_);
    ids.resize(length, padding_);
    return {std::move(ids), dropped};
  }

  [[nodiscard]] std::optional<std::int64_t> most_tokens() const override { return most_tokens_; }

 private:
  void require_length(std::int64_t length) const {
    constexpr std::int64_t kMostLength = 10'000'000;
    const std::int64_t least = std::ssize(start_) + 1;
    if (length >= least && length <= kMostLength) return;
    throw std::invalid_argument("A prompt's length in tokens must be from " +
                                std::to_string(least) + " to " + std::to_string(kMostLength) +
                                ", not " + std::to_string(length) + ".");
  }

  std::unique_ptr<SubwordModel> model_;
  std::optional<std::int64_t> most_tokens_;
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalized_tokens_;
  std::vector<std::int64_t> start_;  ///< one id or none
  std::int64_t end_ = 0;
  std::int64_t padding_ = 0;
};

}  // namespace

std::unique_ptr<Tokenizer> make_tokenizer(std::unique_ptr<SubwordModel> model,
                                          const TokenizerSettings& settings, bool marks_start) {
  return std::make_unique<SubwordTokenizer>(std::move(model), settings, marks_start);
}

}  // namespace flyweight::tokenizing
