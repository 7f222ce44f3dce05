#include "flyweight/io/convert.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/terminal.h"
#include "flyweight/io/text.h"

namespace flyweight::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kWorstShown = 5;

void print_sizes(const WeightFile& file, const std::string& output,
                 const std::vector<ConvertedTensor>& tensors) {
  std::int64_t input_bytes = 0;
  for (const auto& [path, metadata] : file.checkpoint().files()) {
    input_bytes += static_cast<std::int64_t>(fs::file_size(path));
  }
  std::cout << "Wrote " << printable(output) << ": "
            << size_text(static_cast<std::int64_t>(fs::file_size(output))) << ", from "
            << size_text(input_bytes) << ".\n";
  std::map<Format, std::pair<std::int64_t, std::int64_t>> totals;  // tensors and bytes
  for (const ConvertedTensor& tensor : tensors) {
    ++totals[tensor.to].first;
    totals[tensor.to].second += tensor.bytes;
  }
  for (const auto& [format, total] : totals) {
    std::cout << "  " << traits(format).name << ": " << total.first << " tensors, "
              << size_text(total.second) << '\n';
  }
}

void print_errors(std::vector<ConvertedTensor> tensors) {
  std::vector<std::string> damaged;
  for (const ConvertedTensor& tensor : tensors) {
    if (!std::isfinite(tensor.error)) damaged.push_back(tensor.name);
  }
  if (!damaged.empty()) warn("the input holds infinity or NaN in " + some_of(damaged) + ".");
  std::erase_if(tensors, [](const auto& t) { return t.error == 0 || !std::isfinite(t.error); });
  std::ranges::stable_sort(tensors, std::greater(), &ConvertedTensor::error);
  std::cout << (tensors.empty() ? "No value was rounded.\n" : "Worst relative error:\n");
  for (const ConvertedTensor& tensor :
       std::span(tensors).first(std::min(kWorstShown, tensors.size()))) {
    std::cout << c10::str("  ", std::fixed, std::setprecision(2), 100 * tensor.error, "%  ")
              << printable(tensor.name) << '\n';
  }
}

}  // namespace

void run_convert(const ConvertArguments& arguments) {
  const StorageRequest request{as_usage([&] { return parse_format(arguments.format); }),
                               arguments.keep};
  check_output(arguments.output, arguments.input);
  const WeightFile file(arguments.input);
  for (const std::string& part : arguments.keep) {
    const auto has_part = [&](const auto& entry) {
      return entry.first.find(part) != std::string::npos;
    };
    if (part.empty() || std::ranges::none_of(file.entries(), has_part)) {
      throw UsageError("--keep '" + part + "' is no part of any tensor's name in " +
                       arguments.input + ".");
    }
  }
  std::vector<ConvertedTensor> tensors;
  {
    ProgressBar bar("converting");
    tensors = convert_file(file, arguments.output, request,
                           [&](std::int64_t done, std::int64_t total) { bar.update(done, total); });
  }
  print_sizes(file, arguments.output, tensors);
  print_errors(tensors);
}

}  // namespace flyweight::cli
