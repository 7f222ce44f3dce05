#include "flyweight/adapters/peft_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "flyweight/io/json.h"

namespace flyweight {
namespace {

/// The first pattern that matches wins, so order matters.
using OrderedJson = nlohmann::ordered_json;

template <class T>
T field(const OrderedJson& json, const char* name, T fallback) {
  const auto found = json.find(name);
  return found == json.end() || found->is_null() ? fallback : found->get<T>();
}

std::int64_t as_rank(double number) {
  return static_cast<std::int64_t>(std::clamp<double>(number, 0, INT32_MAX));
}

std::vector<std::pair<PathPattern, double>> read_patterns(const OrderedJson& json,
                                                          const char* name) {
  std::vector<std::pair<PathPattern, double>> patterns;
  if (!json.contains(name)) return patterns;
  for (const auto& [pattern, value] : json.at(name).items()) {
    patterns.emplace_back(PathPattern(pattern), value.get<double>());
  }
  return patterns;
}

PeftConfig read_config(const OrderedJson& json) {
  json.get_ref<const OrderedJson::object_t&>();  // throws for anything else
  PeftConfig config;
  for (const char* name : {"alpha", "lora_alpha"}) {
    if (json.contains(name) && !json.at(name).is_null()) config.alpha = json.at(name).get<double>();
  }
  config.rank = as_rank(field<double>(json, "r", 0));
  config.alpha_patterns = read_patterns(json, "alpha_pattern");
  config.rank_patterns = read_patterns(json, "rank_pattern");
  config.rslora = field(json, "use_rslora", false);
  config.fan_in_fan_out = field(json, "fan_in_fan_out", false);
  if (const auto names = json.find("feedforward_modules"); names != json.end()) {
    for (const OrderedJson& name : *names)
      config.feedforward_patterns.emplace_back(name.get<std::string>());
  }
  if (const auto init = json.find("init_lora_weights"); init != json.end() && init->is_string()) {
    for (const char* kind : {"pissa", "olora", "corda", "loftq"}) {
      if (init->get<std::string>().starts_with(kind)) config.base_changing_init = kind;
    }
  }
  TORCH_CHECK_VALUE(
      !json.contains("alora_invocation_tokens") || json.at("alora_invocation_tokens").is_null(),
      "This is an activated LoRA, which acts on some tokens only and so is no change to a weight.");
  return config;
}

std::optional<double> first_match(const std::vector<std::pair<PathPattern, double>>& patterns,
                                  const std::string& path) {
  for (const auto& [pattern, value] : patterns) {
    if (pattern.matches(path)) return value;
  }
  return std::nullopt;
}

}  // namespace

PathPattern::PathPattern(const std::string& expression) {
  const std::string whole = "(?:^|\\.)(" + expression + ")$";
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(whole.data()), whole.size(), 0,
                                   &error, &offset, nullptr);
  TORCH_CHECK_VALUE(code != nullptr, "The adapter's pattern '", expression,
                    "' is not a regular expression.");
  compiled_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

bool PathPattern::matches(const std::string& path) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(static_cast<pcre2_code*>(compiled_.get()),
                                 reinterpret_cast<PCRE2_SPTR>(path.data()), path.size(), 0, 0,
                                 data.get(), nullptr);
  TORCH_CHECK_VALUE(result >= PCRE2_ERROR_NOMATCH,
                    "One of the adapter's patterns takes too long to match ", path, ".");
  return result != PCRE2_ERROR_NOMATCH;
}

void PeftConfig::configure(const std::string& path, LayerTensors& layer) const {
  layer.transposed = fan_in_fan_out;
  layer.configured_rank = as_rank(first_match(rank_patterns, path).value_or(rank));
  layer.configured_feedforward = std::ranges::any_of(
      feedforward_patterns, [&](const PathPattern& pattern) { return pattern.matches(path); });
  if (layer.alpha) return;
  const std::optional<double> own = first_match(alpha_patterns, path);
  layer.alpha = own ? own : alpha;
  layer.alpha_from_config = true;
  layer.alpha_over_root = rslora;
}

PeftConfig parse_peft_config(const std::string& text, const std::string& what) {
  return read_json<OrderedJson>(text, what, read_config);
}

std::map<std::string, PeftConfig> parse_adapter_metadata(const std::string& text,
                                                         const std::string& what) {
  return read_json<OrderedJson>(text, what, [](OrderedJson json) {
    std::map<std::string, OrderedJson> fields;
    for (auto& [key, value] : json.get_ref<OrderedJson::object_t&>()) {
      const std::size_t dot = key.find('.');
      fields[dot == std::string::npos ? "" : key.substr(0, dot)][key.substr(dot + 1)] =
          std::move(value);
    }
    std::map<std::string, PeftConfig> configs;
    for (const auto& [component, config] : fields) configs[component] = read_config(config);
    return configs;
  });
}

}  // namespace flyweight
