#include <iostream>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/terminal.h"
#include "flyweight/adapters/merge_file.h"
#include "flyweight/io/text.h"

namespace flyweight::cli {
namespace {

FileMergeOptions parse_options(const MergeArguments& arguments) {
  FileMergeOptions options;
  if (!arguments.format.empty()) options.format = parse_format(arguments.format);
  if (!arguments.rounding.empty()) options.rounding = parse_rounding(arguments.rounding);
  if (arguments.strict) options.matching = Matching::kAll;
  return options;
}

}  // namespace

void run_merge(const MergeArguments& arguments) {
  FileMergeOptions options = as_usage([&] { return parse_options(arguments); });
  check_output(arguments.output, arguments.base);
  std::vector<AdapterUse> adapters;
  for (const std::string& lora : arguments.loras) {
    adapters.push_back(parse_lora(lora));
    check_output(arguments.output, adapters.back().path);
  }
  options.on_report = [](const AdapterUse& use, const AdapterReport& report) {
    report_adapter(std::cout, use, report);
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
