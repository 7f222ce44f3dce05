// T5's tokenizer: each word is cut into the pieces that are likeliest together.
#include <algorithm>

#include "flyweight/text/character_map.h"
#include "flyweight/text/prefix_table.h"
#include "flyweight/text/subword_tokenizer.h"
#include "flyweight/text/t5_vocabulary.h"
#include "flyweight/text/unicode.h"

namespace flyweight::tokenizing {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kWordStart = "\xE2\x96\x81";  // U+2581, a low block
constexpr std::int64_t kUnknown = 2;                     // in transformers, whatever the files say
constexpr double kUnknownPenalty = 10;

class T5Model final : public SubwordModel {
 public:
  T5Model(const fs::path& path, T5Vocabulary vocabulary)
      : character_map_(path, vocabulary.character_map),
        pieces_(std::move(vocabulary.pieces)),
        scores_(std::move(vocabulary.scores)) {
    if (std::ssize(scores_) <= kUnknown) refuse_damaged(path, "it has too few pieces");
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
  }

  [[nodiscard]] std::string normalize(std::string_view text) const override {
    return character_map_.apply(text);
  }

  void append_ids(std::string_view text, std::vector<std::int64_t>& ids) const override {
    std::string word;
    while (!text.empty()) {
      const auto [code, bytes] = first_character(text);
      const std::string_view character = text.substr(0, bytes);
      text.remove_prefix(bytes);
      if (is_space(code) || character == kWordStart) {
        append_word(word, ids);
        word.clear();
      }
      if (is_space(code)) continue;
      if (word.empty() && character != kWordStart) word = kWordStart;
      word += character;
    }
    append_word(word, ids);
  }

  [[nodiscard]] std::optional<std::int64_t> find(const std::string& token) const override {
    return pieces_.find(token);
  }

  [[nodiscard]] std::int64_t size() const override { return std::ssize(scores_); }

 private:
  /// The best way to cut the bytes before some place.
  struct Cut {
    double score = 0;
    std::size_t last_bytes = 0;  ///< 0 until a way is found
    std::int64_t last_id = 0;
  };

  /// Viterbi's algorithm. Of equal scores, the one with the longer last piece stays.
  [[nodiscard]] std::vector<Cut> best_cuts(std::string_view word) const {
    std::vector<Cut> best(word.size() + 1);
    for (std::size_t start = 0; start < word.size();) {
      const auto offer = [&](std::size_t bytes, std::int64_t id, double score) {
        const Cut candidate{best[start].score + score, bytes, id};
        Cut& known = best[start + bytes];
        if (known.last_bytes == 0 || candidate.score > known.score) known = candidate;
      };
      const std::size_t character_bytes = first_character(word.substr(start)).bytes;
      bool is_known = false;
      pieces_.for_each_prefix(word.substr(start), [&](const PrefixTable::Entry& piece) {
        offer(piece.key.size(), static_cast<std::int64_t>(piece.index), scores_[piece.index]);
        is_known = is_known || piece.key.size() == character_bytes;
      });
      if (!is_known) offer(character_bytes, kUnknown, unknown_score_);
      start += character_bytes;
    }
    return best;
  }

  void append_word(std::string_view word, std::vector<std::int64_t>& ids) const {
    const std::vector<Cut> best = best_cuts(word);
    std::vector<std::int64_t> backwards;
    for (std::size_t end = word.size(); end > 0; end -= best[end].last_bytes) {
      const std::int64_t id = best[end].last_id;
      const bool extends_unknown = id == kUnknown && !backwards.empty() && backwards.back() == id;
      if (!extends_unknown) backwards.push_back(id);
    }
    ids.insert(ids.end(), backwards.rbegin(), backwards.rend());
  }

  CharacterMap character_map_;
  PrefixTable pieces_;
  std::vector<double> scores_;
  double unknown_score_ = 0;
};

std::string sentinel(std::int64_t number) { return "<extra_id_" + std::to_string(number) + ">"; }

std::unique_ptr<Tokenizer> read_t5(const fs::path& folder) {
  const bool is_json = is_present(folder / "tokenizer.json");
  const fs::path path = folder / (is_json ? "tokenizer.json" : "spiece.model");
  if (!is_present(path)) {
    refuse(folder, "has no tokenizer.json and no spiece.model. Give the folder of T5's tokenizer.");
  }
  T5Vocabulary vocabulary = is_json ? read_unigram_json(path) : read_sentencepiece_model(path);
  TokenizerSettings settings = read_settings(
      folder, {{"eos_token", {"</s>"}}, {"pad_token", {"<pad>"}}, {"unk_token", {"<unk>"}}},
      vocabulary.added);
  for (std::int64_t number = settings.sentinel_count; !is_json && number-- > 0;) {
    vocabulary.pieces.push_back(sentinel(number));
    vocabulary.scores.push_back(0);
  }
  if (!settings.extras) {
    settings.extras.emplace();
    for (std::int64_t number = 0; number < settings.sentinel_count; ++number) {
      settings.extras->push_back({sentinel(number)});
    }
  }
  return make_tokenizer(std::make_unique<T5Model>(path, std::move(vocabulary)), settings,
                        /*marks_start=*/false);
}

}  // namespace
}  // namespace flyweight::tokenizing

std::unique_ptr<flyweight::Tokenizer> flyweight::read_t5_tokenizer(
    const std::filesystem::path& folder) {
  return tokenizing::read_t5(folder);
}
