#include <charconv>
#include <cmath>
#include <iostream>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "flyweight/adapters/merge_file.h"
#include "flyweight/io/checkpoint.h"

namespace flyweight::cli {
namespace {

namespace fs = std::filesystem;

/// FILE[:STRENGTH]. A file's own name may hold colons.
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

FileMergeOptions parse_options(const MergeArguments& arguments) {
  FileMergeOptions options;
  if (!arguments.format.empty()) options.format = parse_format(arguments.format);
  if (!arguments.rounding.empty()) options.rounding = parse_rounding(arguments.rounding);
  if (arguments.strict) options.matching = Matching::kAll;
  return options;
}

void refuse_to_overwrite(const fs::path& input, const fs::path& output) {
  const Checkpoint checkpoint(input);
  const auto is_output = [&](const fs::path& path) {
    return fs::exists(output) && fs::equivalent(path, output);
  };
  if (is_output(checkpoint.path()) ||
      std::ranges::any_of(checkpoint.files(), is_output,
                          [](const auto& file) { return file.first; })) {
    throw UsageError("the output " + output.string() +
                     " is an input. A merge cannot be undone, so give it a new name.");
  }
}

}  // namespace

void run_merge(const MergeArguments& arguments) {
  FileMergeOptions options = as_usage([&] { return parse_options(arguments); });
  refuse_to_overwrite(arguments.base, arguments.output);
  std::vector<AdapterUse> adapters;
  for (const std::string& lora : arguments.loras) {
    adapters.push_back(parse_lora(lora));
    refuse_to_overwrite(adapters.back().path, arguments.output);
  }
  options.on_report = [](const AdapterUse& use, const AdapterReport& report) {
    const std::string name = use.path.string();
    std::cout << printable(name + c10::str(" at strength ", use.strength, ": ") + report.summary())
              << '\n'
              << std::flush;
    if (const std::string problems = report.problems(); !problems.empty()) {
      std::cerr << printable("warning: " + name + " does not apply in full:" + problems) << '\n';
    }
  };
  MergeQuality quality;
  {
    ProgressBar bar("merging");
    options.progress = [&](std::int64_t done, std::int64_t total) { bar.update(done, total); };
    quality = merge_file(arguments.base, adapters, arguments.output, options);
  }
  std::cout << "Wrote " << printable(arguments.output) << ": " << quality.text() << ".\n";
}

}  // namespace flyweight::cli
