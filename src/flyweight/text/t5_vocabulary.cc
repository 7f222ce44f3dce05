#include "flyweight/text/t5_vocabulary.h"

#include <cmath>
#include <cstring>

#include "flyweight/text/unicode.h"

namespace flyweight::tokenizing {

namespace fs = std::filesystem;

namespace {

std::string from_base64(const fs::path& path, std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  std::uint32_t bits = 0;
  int bit_count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const std::size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) refuse_damaged(path, "precompiled_charsmap is not base64");
    bits = bits << 6 | value;
    bit_count += 6;
    if (bit_count < 8) continue;
    bit_count -= 8;
    bytes += static_cast<char>(bits >> bit_count);
  }
  return bytes;
}

/// transformers ignores every other normalizer of a T5 tokenizer.
std::string character_map_in(const fs::path& path, const Json& normalizer) {
  if (normalizer.is_null()) return {};
  for (const Json& step : normalizer.value("normalizers", Json::array({normalizer}))) {
    if (step.at("type") == "Precompiled") {
      return from_base64(path, step.at("precompiled_charsmap").get<std::string>());
    }
  }
  return {};
}

/// Walks the fields of a Protocol Buffers message, which is all that spiece.model needs of them.
class Fields {
 public:
  Fields(const fs::path& path, std::string_view message) : path_(path), rest_(message) {}

  /// Moves to the next field, if there is one.
  bool next() {
    enum WireType : std::uint8_t { kInteger = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };
    if (rest_.empty()) return false;
    const std::uint64_t tag = take_integer();
    number = tag >> 3;
    integer = 0;
    bytes = {};
    switch (tag & 7) {
      case kInteger: integer = take_integer(); break;
      case kFixed64: bytes = take(8); break;
      case kSized: bytes = take(take_integer()); break;
      case kFixed32: bytes = take(4); break;
      default: refuse_damaged(path_, "it is not a SentencePiece model");
    }
    return true;
  }

  std::uint64_t number = 0;
  std::uint64_t integer = 0;
  std::string_view bytes;

 private:
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) refuse_damaged(path_, "it ends inside a field");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::uint64_t take_integer() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    refuse_damaged(path_, "it is not a SentencePiece model");
  }

  const fs::path& path_;
  std::string_view rest_;
};

void add_piece(const fs::path& path, std::string_view message, T5Vocabulary& vocabulary) {
  enum Field : std::uint8_t { kText = 1, kScore = 2, kType = 3 };
  constexpr std::uint64_t kControlType = 3;
  std::string text;
  float score = 0;
  bool is_control = false;
  for (Fields field(path, message); field.next();) {
    if (field.number == kText) text = field.bytes;
    if (field.number == kType) is_control = field.integer == kControlType;
    if (field.number == kScore && field.bytes.size() == sizeof score) {
      std::memcpy(&score, field.bytes.data(), sizeof score);
    }
  }
  const std::int64_t id = std::ssize(vocabulary.pieces);
  if (text.empty() || find_invalid_utf8(text) || !std::isfinite(score)) {
    refuse_damaged(path, "piece " + std::to_string(id) + " is not valid");
  }
  if (is_control) vocabulary.added[id] = {text};
  vocabulary.pieces.push_back(std::move(text));
  vocabulary.scores.push_back(score);
}

void require_unigram(const fs::path& path, std::string_view trainer) {
  constexpr std::uint64_t kModelTypeField = 3;
  constexpr std::uint64_t kUnigram = 1;
  for (Fields field(path, trainer); field.next();) {
    if (field.number == kModelTypeField && field.integer != kUnigram) {
      refuse(path, "is not T5's tokenizer: it is not a Unigram model. Give T5's spiece.model.");
    }
  }
}

std::string character_map_in(const fs::path& path, std::string_view normalizer) {
  constexpr std::uint64_t kCharacterMapField = 2;
  for (Fields field(path, normalizer); field.next();) {
    if (field.number == kCharacterMapField) return std::string(field.bytes);
  }
  return {};
}

}  // namespace

T5Vocabulary read_unigram_json(const fs::path& path) {
  return read_object(path, [&](const Json& tokenizer) {
    const Json& pieces = tokenizer.at("model").at("vocab");
    if (!pieces.is_array()) {
      refuse(path, "is not T5's tokenizer: it has no scored pieces. Are CLIP's and T5's swapped?");
    }
    T5Vocabulary vocabulary;
    for (const Json& piece : pieces) {
      vocabulary.pieces.push_back(piece.at(0).get<std::string>());
      vocabulary.scores.push_back(piece.at(1).get<double>());
    }
    vocabulary.character_map = character_map_in(path, tokenizer.value("normalizer", Json()));
    vocabulary.added = added_tokens_in(tokenizer);
    return vocabulary;
  });
}

T5Vocabulary read_sentencepiece_model(const fs::path& path) {
  enum Field : std::uint8_t { kPiece = 1, kTrainer = 2, kNormalizer = 3 };
  const std::string content = read_file(path);
  T5Vocabulary vocabulary;
  std::optional<std::string_view> normalizer;
  for (Fields field(path, content); field.next();) {
    if (field.number == kPiece) add_piece(path, field.bytes, vocabulary);
    if (field.number == kTrainer) require_unigram(path, field.bytes);
    if (field.number == kNormalizer) normalizer = field.bytes;
  }
  // It follows the pieces, so its absence shows a file that was cut between two fields.
  if (!normalizer) refuse_damaged(path, "it has no normalizer");
  vocabulary.character_map = character_map_in(path, *normalizer);
  return vocabulary;
}

}  // namespace flyweight::tokenizing
