#include "cli/files.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "cli/commands.h"
#include "flyweight/io/checkpoint.h"
#include "flyweight/io/text.h"

namespace flyweight::cli {

namespace fs = std::filesystem;

AdapterUse parse_lora(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string::npos || fs::exists(text)) return {text};
  std::string number = text.substr(colon + 1);
  std::erase(number, ' ');
  if (number.starts_with('+')) number.erase(0, 1);
  float strength = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), strength);
  const std::string path = text.substr(0, colon);
  if (error == std::errc() && end == number.data() + number.size() && std::isfinite(strength)) {
    return {path, strength};
  }
  if (!fs::exists(path)) return {text};
  throw UsageError("in --lora " + text + ", '" + number +
                   "' is not a strength. Write a number such as 0.8.");
}

void check_output(const fs::path& output, const fs::path& input) {
  if (lower_case(output.extension().string()) == ".gguf") {
    throw UsageError("Flyweight writes safetensors, so the output cannot be " + output.string() +
                     ".");
  }
  const Checkpoint checkpoint(input);
  const auto is_output = [&](const fs::path& path) {
    return fs::exists(output) && fs::equivalent(path, output);
  };
  if (is_output(checkpoint.path()) ||
      std::ranges::any_of(checkpoint.files(), is_output,
                          [](const auto& file) { return file.first; })) {
    throw UsageError("the output " + output.string() +
                     " is an input. This cannot be undone, so give it a new name.");
  }
}

}  // namespace flyweight::cli
