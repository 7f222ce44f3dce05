#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace flyweight::cli {

/// The arguments are wrong in themselves, whatever the files hold.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct MergeArguments {
  std::string base;
  std::vector<std::string> loras;  ///< FILE[:STRENGTH]
  std::string output;
  std::string format;
  std::string rounding;
  bool strict = false;
};

void run_merge(const MergeArguments& arguments);

struct InspectArguments {
  std::string file;
  std::string against;
  bool json = false;
};

void run_inspect(const InspectArguments& arguments);

}  // namespace flyweight::cli
