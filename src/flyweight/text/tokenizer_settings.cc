#include "flyweight/text/tokenizer_settings.h"

#include <algorithm>
#include <charconv>

namespace flyweight::tokenizing {

namespace fs = std::filesystem;

namespace {

constexpr std::int64_t kMostCount = 1'000'000;

AddedToken token_from(const Json& token, bool special) {
  if (token.is_string()) return {token.get<std::string>()};
  return {.content = token.at("content").get<std::string>(),
          .normalized = token.value("normalized", !token.value("special", special)),
          .single_word = token.value("single_word", false),
          .strips_left = token.value("lstrip", false),
          .strips_right = token.value("rstrip", false)};
}

void read_special_tokens(const Json& file, TokenizerSettings& settings) {
  for (const auto& [key, value] : file.items()) {
    if (key.ends_with("_token") && (value.is_string() || value.is_object())) {
      settings.roles[key] = token_from(value, true);
    } else if (key.ends_with("_special_tokens") && value.is_array()) {
      if (!settings.extras) settings.extras.emplace();
      for (const Json& token : value) settings.extras->push_back(token_from(token, true));
    }
  }
}

/// Returns whether the file lists the added tokens, which makes it the only one that counts.
bool read_config(const fs::path& path, const Json& config, TokenizerSettings& settings) {
  const auto require = [&](const std::string& key, const Json& usual) {
    if (config.value(key, usual) == usual) return;
    refuse(path, "sets " + key + ", but only " + usual.dump() + " is supported. Remove that line.");
  };
  require("padding_side", "right");
  require("truncation_side", "right");
  require("split_special_tokens", false);
  read_special_tokens(config, settings);

  // transformers writes 1e30 to mean that there is no limit.
  const Json most = config.value("model_max_length", Json());
  if (most.is_number() && most >= 1 && most <= kMostCount) {
    settings.most_tokens = most.get<std::int64_t>();
  }
  const Json sentinels = config.value("extra_ids", Json(settings.sentinel_count));
  if (!sentinels.is_number() || sentinels < 0 || sentinels > kMostCount) {
    refuse_damaged(path, "extra_ids is " + sentinels.dump());
  }
  settings.sentinel_count = sentinels.get<std::int64_t>();

  if (!config.contains("added_tokens_decoder")) return false;
  for (const auto& [key, token] : config.at("added_tokens_decoder").items()) {
    std::int64_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      refuse_damaged(path, "an added token has the id '" + key + "'");
    }
    settings.added[id] = token_from(token, false);
  }
  return true;
}

bool is_special(const TokenizerSettings& settings, const std::string& content) {
  const auto matches = [&](const AddedToken& token) { return token.content == content; };
  return std::ranges::any_of(settings.roles, matches, &TokensByRole::value_type::second) ||
         (settings.extras && std::ranges::any_of(*settings.extras, matches));
}

}  // namespace

std::map<std::int64_t, AddedToken> added_tokens_in(const Json& tokenizer) {
  std::map<std::int64_t, AddedToken> added;
  for (const Json& token : tokenizer.value("added_tokens", Json::array())) {
    added[token.at("id").get<std::int64_t>()] = token_from(token, false);
  }
  return added;
}

TokenizerSettings read_settings(const fs::path& folder, TokensByRole default_roles,
                                const std::map<std::int64_t, AddedToken>& listed) {
  TokenizerSettings settings;
  settings.roles = std::move(default_roles);
  if (const fs::path path = folder / "tokenizer_config.json"; is_present(path)) {
    const auto read = [&](const Json& config) { return read_config(path, config, settings); };
    if (read_object(path, read)) return settings;
  }
  if (const fs::path path = folder / "special_tokens_map.json"; is_present(path)) {
    read_object(path, [&](const Json& file) { read_special_tokens(file, settings); });
  }
  if (const fs::path path = folder / "added_tokens.json"; is_present(path)) {
    read_object(path, [&](const Json& file) {
      for (const auto& [content, id] : file.items()) {
        settings.added[id.get<std::int64_t>()] = {content, !is_special(settings, content)};
      }
    });
  }
  for (const auto& [id, token] : listed) settings.added[id] = token;
  return settings;
}

}  // namespace flyweight::tokenizing
