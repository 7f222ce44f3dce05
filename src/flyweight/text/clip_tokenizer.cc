// CLIP's tokenizer: lower-case words, each encoded by merging pairs of bytes.
#include <algorithm>
#include <array>
#include <limits>
#include <sstream>
#include <unordered_set>

#include "flyweight/text/byte_pairs.h"
#include "flyweight/text/subword_tokenizer.h"
#include "flyweight/text/unicode.h"

namespace flyweight::tokenizing {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kStart = "<|startoftext|>";
constexpr std::string_view kEnd = "<|endoftext|>";
constexpr const char* kWordEnd = "</w>";

/// The vocabulary spells a byte as its Latin-1 character, or, in order from U+0100, as a stand-in
/// for one that does not print.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  std::int32_t stand_in = 0x100;
  for (std::int32_t byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    append_character(spellings[byte], prints ? byte : stand_in++);
  }
  return spellings;
}

/// A word is a contraction, one digit, or a run of letters, of spaces or of anything else.
std::string_view first_word(std::string_view text) {
  for (const std::string_view contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (text.starts_with(contraction)) return contraction;
  }
  auto [code, bytes] = first_character(text);
  const CharacterKind kind = kind_of(code);
  while (kind != CharacterKind::kNumber && bytes < text.size()) {
    const Character next = first_character(text.substr(bytes));
    if (kind_of(next.code) != kind) break;
    bytes += next.bytes;
  }
  return text.substr(0, bytes);
}

class ClipModel final : public SubwordModel {
 public:
  ClipModel(const fs::path& path, const Json& vocabulary) {
    ids_.reserve(vocabulary.size());
    for (const auto& [token, id] : vocabulary.items()) {
      if (!id.is_number_unsigned() || id >= std::numeric_limits<std::int32_t>::max()) {
        refuse_damaged(path, "the token '" + token + "' has no valid id");
      }
      size_ = std::max<std::int64_t>(size_, id.get<std::int32_t>() + 1);
      ids_.emplace(token, id.get<std::int32_t>());
    }
    if (std::ranges::none_of(ids_, [](auto& entry) { return entry.first.ends_with(kWordEnd); })) {
      refuse(path, "is not CLIP's vocabulary: no token ends in </w>. Give CLIP's tokenizer.");
    }
  }

  /// Returns the id of the merged token.
  std::int32_t add_merge(const fs::path& path, const std::string& left, const std::string& right) {
    const auto id_of = [&](const std::string& token) {
      const auto found = ids_.find(token);
      if (found != ids_.end()) return found->second;
      refuse_damaged(path, "a merge needs '" + token + "', which the vocabulary lacks");
    };
    const std::int32_t merged = id_of(left + right);
    pairs_.add_rule(id_of(left), id_of(right), merged);
    return merged;
  }

  std::int32_t add_merge(const fs::path& path, const std::string& line) {
    const std::size_t space = line.find(' ');
    if (space == std::string::npos) refuse_damaged(path, "'" + line + "' is not a pair of tokens");
    return add_merge(path, line.substr(0, space), line.substr(space + 1));
  }

  /// Whether `token` is two others in a row, as the result of every merge is.
  [[nodiscard]] bool is_pair(const std::string& token) const {
    constexpr std::size_t kMostBytes = 256;  // bounds the work on an absurd token
    for (std::size_t cut = 1; cut < token.size() && token.size() <= kMostBytes; ++cut) {
      if (ids_.contains(token.substr(0, cut)) && ids_.contains(token.substr(cut))) return true;
    }
    return false;
  }

  void read_merges(const fs::path& path) {
    std::istringstream lines(read_file(path));
    std::unordered_set<std::int32_t> made;
    for (std::string line; std::getline(lines, line);) {
      if (line.ends_with('\r')) line.pop_back();
      if (!line.empty() && !line.starts_with("#version")) made.insert(add_merge(path, line));
    }
    // Nothing else shows that the file was cut at the end of a line.
    for (const auto& [token, id] : ids_) {
      if (!made.contains(id) && is_pair(token)) {
        refuse_damaged(path, "no merge makes '" + token + "', which the vocabulary has");
      }
    }
  }

  /// Small vocabularies lack some bytes, which then count as `unknown`.
  void look_up_bytes(const fs::path& folder, const std::string& unknown) {
    const auto id_of = [&](const std::string& token) {
      const auto found = ids_.find(ids_.contains(token) ? token : unknown);
      if (found != ids_.end()) return found->second;
      refuse(folder, "has a vocabulary with neither every byte nor the unknown token '" + unknown +
                         "'. Check unk_token in its tokenizer_config.json.");
    };
    const std::array<std::string, 256> spellings = byte_spellings();
    for (std::size_t byte = 0; byte < spellings.size(); ++byte) {
      inner_bytes_[byte] = id_of(spellings[byte]);
      last_bytes_[byte] = id_of(spellings[byte] + kWordEnd);
    }
  }

  [[nodiscard]] std::string normalize(std::string_view text) const override {
    const std::string lowered = composed_lower_case(text);
    std::string result;
    for (std::string_view rest = lowered; !rest.empty();) {
      const auto [code, bytes] = first_character(rest);
      if (!is_space(code)) {
        result += rest.substr(0, bytes);
      } else if (!result.ends_with(' ')) {
        result += ' ';
      }
      rest.remove_prefix(bytes);
    }
    return result;
  }

  void append_ids(std::string_view text, std::vector<std::int64_t>& ids) const override {
    while (!text.empty()) {
      // A marker gets here if it was written in capitals. It ends a word, but is spelled out.
      const std::string_view marker = text.starts_with(kStart) ? kStart : kEnd;
      if (text.starts_with(marker)) {
        append_word("<|", ids);
        append_word(marker.substr(2, marker.size() - 4), ids);
        append_word("|>", ids);
        text.remove_prefix(marker.size());
      } else {
        const std::string_view word = first_word(text);
        if (word != " ") append_word(word, ids);
        text.remove_prefix(word.size());
      }
    }
  }

  [[nodiscard]] std::optional<std::int64_t> find(const std::string& token) const override {
    if (!ids_.contains(token)) return std::nullopt;
    return ids_.at(token);
  }

  [[nodiscard]] std::int64_t size() const override { return size_; }

 private:
  void append_word(std::string_view word, std::vector<std::int64_t>& ids) const {
    std::vector<std::int32_t> bytes;
    bytes.reserve(word.size());
    for (const std::uint8_t byte : word) bytes.push_back(inner_bytes_[byte]);
    bytes.back() = last_bytes_[static_cast<std::uint8_t>(word.back())];
    for (const std::int32_t id : pairs_.merge(std::move(bytes))) ids.push_back(id);
  }

  std::unordered_map<std::string, std::int32_t> ids_;
  std::int64_t size_ = 0;
  std::array<std::int32_t, 256> inner_bytes_{};
  std::array<std::int32_t, 256> last_bytes_{};  ///< a word's last byte has ids of its own
  BytePairs pairs_;
};

std::unique_ptr<ClipModel> model_in(const fs::path& path, const Json& tokenizer) {
  const Json& stored = tokenizer.at("model");
  if (!stored.contains("merges")) {
    refuse(path, "is not CLIP's tokenizer: it has no merges. Are CLIP's and T5's swapped?");
  }
  auto model = std::make_unique<ClipModel>(path, stored.at("vocab"));
  for (const Json& merge : stored.at("merges")) {
    if (merge.is_string()) {
      model->add_merge(path, merge.get<std::string>());
    } else {
      model->add_merge(path, merge.at(0).get<std::string>(), merge.at(1).get<std::string>());
    }
  }
  return model;
}

std::unique_ptr<Tokenizer> read_clip(const fs::path& folder) {
  std::unique_ptr<ClipModel> model;
  std::map<std::int64_t, AddedToken> listed;
  if (const fs::path whole = folder / "tokenizer.json"; is_present(whole)) {
    read_object(whole, [&](const Json& tokenizer) {
      model = model_in(whole, tokenizer);
      listed = added_tokens_in(tokenizer);
    });
  } else if (const fs::path path = folder / "vocab.json"; is_present(path)) {
    read_object(path, [&](const Json& ids) { model = std::make_unique<ClipModel>(path, ids); });
    model->read_merges(folder / "merges.txt");
  } else {
    refuse(folder, "has no tokenizer.json and no vocab.json. Give the folder of CLIP's tokenizer.");
  }
  const AddedToken start{std::string(kStart)};
  const AddedToken end{std::string(kEnd)};
  const TokenizerSettings settings = read_settings(
      folder, {{"bos_token", start}, {"eos_token", end}, {"pad_token", end}, {"unk_token", end}},
      listed);
  model->look_up_bytes(folder, settings.roles.at("unk_token").content);
  return make_tokenizer(std::move(model), settings, /*marks_start=*/true);
}

}  // namespace
}  // namespace flyweight::tokenizing

std::unique_ptr<flyweight::Tokenizer> flyweight::read_clip_tokenizer(
    const std::filesystem::path& folder) {
  return tokenizing::read_clip(folder);
}
