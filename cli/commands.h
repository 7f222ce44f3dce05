#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace flyweight::cli {

/// The arguments are wrong in themselves, whatever the files hold.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Calls `parse`, whose complaints are about the arguments.
template <class Parse>
auto as_usage(const Parse& parse) {
  try {
    return parse();
  } catch (const c10::ValueError& error) {
    throw UsageError(error.msg());
  }
}

/// The device need not exist here. A GPU's index is 0 if it is not given.
c10::Device parse_device(const std::string& text);

struct GenerateArguments {
  std::string model, t5, clip, vae, tokenizers, base;
  std::vector<std::string> prompts;
  std::vector<std::string> seeds{"0"};
  std::string output;
  std::vector<std::string> loras;  ///< FILE[:STRENGTH]
  std::optional<std::string> width, height, steps, t5_length, guidance;
  bool bypass_guidance = false;
  std::optional<std::string> type, quantize, ram;
  std::string matmul = "precise";
  std::vector<std::string> devices, vram;
  bool strict = false;
  bool verbose = false;
};

void run_generate(const GenerateArguments& arguments);

struct MergeArguments {
  std::string base;
  std::vector<std::string> loras;  ///< FILE[:STRENGTH]
  std::string output;
  std::string format;
  std::string rounding;
  bool strict = false;
};

void run_merge(const MergeArguments& arguments);

struct ConvertArguments {
  std::string input;
  std::string output;
  std::string format;
  std::vector<std::string> keep;
};

void run_convert(const ConvertArguments& arguments);

struct InspectArguments {
  std::string file;
  std::string against;
  bool json = false;
};

void run_inspect(const InspectArguments& arguments);

struct PlanArguments {
  std::string model;
  std::vector<std::string> devices;
  std::vector<std::string> vram;
  std::optional<std::string> ram, reserve, other_models, quantize;
  bool json = false;
};

void run_plan(const PlanArguments& arguments);

}  // namespace flyweight::cli
