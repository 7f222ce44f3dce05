// The two files that can hold T5's vocabulary.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "flyweight/text/tokenizer_settings.h"

namespace flyweight::tokenizing {

struct T5Vocabulary {
  std::vector<std::string> pieces;  ///< by id
  std::vector<double> scores;       ///< log probabilities, by id
  std::string character_map;        ///< as `CharacterMap` takes it
  std::map<std::int64_t, AddedToken> added;
};

T5Vocabulary read_unigram_json(const std::filesystem::path& path);

/// The file lacks the <extra_id_N> tokens.
T5Vocabulary read_sentencepiece_model(const std::filesystem::path& path);

}  // namespace flyweight::tokenizing
