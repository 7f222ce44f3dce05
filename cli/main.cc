#include "cli/main.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <iostream>

#include "cli/commands.h"
#include "flyweight/io/file.h"
#include "flyweight/io/text.h"
#include "flyweight/kernels/cpu/instruction_set.h"

namespace flyweight::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

const std::string kFormats = "f32, f16, bf16, fp8_e4m3, fp8_e5m2, int8 or int8_convrot";

std::string version_text() {
  return c10::str("flyweight " FLYWEIGHT_VERSION " (torch " FLYWEIGHT_TORCH_VERSION,
                  ", instruction set ", kernels::current_instruction_set().name(), ", threads ",
                  at::get_num_threads(), ")");
}

/// An option that may be given several times, with one value each.
CLI::Option* add_repeated(CLI::App& command, const std::string& name,
                          std::vector<std::string>& values, const std::string& type,
                          const std::string& help) {
  return command.add_option(name, values, help)->allow_extra_args(false)->type_name(type);
}

void add_generate(CLI::App& app, GenerateArguments& arguments) {
  CLI::App& command = *app.add_subcommand("generate", "Make pictures with FLUX.1 dev or schnell");
  const auto add = [&](const char* name, auto& value, const char* type, const std::string& help) {
    const auto has_text = [](const std::string& text) {
      return text.empty() ? "it cannot be empty" : "";
    };
    return command.add_option(name, value, help)->type_name(type)->check(has_text);
  };
  add("--model", arguments.model, "PATH",
      "A diffusers folder, an all-in-one file, or the transformer alone")
      ->required();
  add("--t5", arguments.t5, "PATH", "The T5 text encoder, if not the model's own");
  add("--clip", arguments.clip, "PATH", "The CLIP text encoder, if not the model's own");
  add("--vae", arguments.vae, "PATH", "The VAE, if not the model's own");
  add("--tokenizers", arguments.tokenizers, "DIR", "A folder that has tokenizer/ and tokenizer_2/");
  add("--base", arguments.base, "DIR", "A diffusers folder for whatever the other files lack");
  add_repeated(command, "-p,--prompt", arguments.prompts, "TEXT",
               "What to draw; repeat it for several pictures")
      ->required();
  add("-o,--output", arguments.output, "FILE",
      "The PNG file to write; several are numbered, as FILE-1.png")
      ->required();
  add_repeated(command, "--lora", arguments.loras, "FILE[:STRENGTH]",
               "An adapter; repeat it to stack them, in order");
  command.add_flag("--strict", arguments.strict, "Fail if any tensor of an adapter does not apply");
  add("--width", arguments.width, "N", "In pixels (default: the model's, 1024 for FLUX.1)");
  add("--height", arguments.height, "N", "In pixels (default: the same)");
  add("--steps", arguments.steps, "N", "Default: 28 for dev, 4 for schnell");
  add_repeated(command, "--seed", arguments.seeds, "N",
               "Default: 0; repeat it for several pictures of each prompt");
  add("--guidance", arguments.guidance, "X", "For dev (default: 3.5)");
  command.add_flag("--bypass-guidance", arguments.bypass_guidance,
                   "Leave the guidance term out, as some fine-tunes were trained");
  add("--t5-length", arguments.t5_length, "N",
      "Tokens to pad or cut the prompt to (default: 512 for dev, 256 for schnell)");
  add("--dtype", arguments.type, "TYPE",
      "Compute in f32, bf16 or f16 (default: f32 on the CPU, bf16 on a GPU)");
  add("--quantize", arguments.quantize, "FORMAT", "Store wider weights as " + kFormats);
  add("--matmul", arguments.matmul, "MODE",
      "precise, or fast to round the transformer's activations to 8 bits");
  add_repeated(command, "--device", arguments.devices, "DEVICE",
               "Where to run; repeat it to split (default: cuda:0 if there is one)");
  add_repeated(command, "--vram", arguments.vram, "SIZE",
               "Each GPU's budget; repeat it if they differ (default: what is free)");
  add("--ram", arguments.ram, "SIZE", "The whole process's budget (default: what is available)");
  command.add_flag("-v,--verbose", arguments.verbose, "Print the plan, and the time of each phase");
  command.footer(
      "Example:\n  flyweight generate --model FLUX.1-dev --prompt \"a fox in snow\" --lora "
      "ink.safetensors:0.8 "
      "--quantize int8 --ram 8GiB -o fox.png");
  command.callback([&] { run_generate(arguments); });
}

void add_merge(CLI::App& app, MergeArguments& arguments) {
  CLI::App& command =
      *app.add_subcommand("merge", "Write a checkpoint with adapters merged into it");
  command
      .add_option("base", arguments.base,
                  "A safetensors or GGUF file, a shard index or a model's folder")
      ->required()
      ->type_name("PATH");
  add_repeated(command, "--lora", arguments.loras, "FILE[:STRENGTH]",
               "An adapter file or PEFT folder; repeat it to stack them, in order")
      ->required();
  command.add_option("-o,--output", arguments.output, "The safetensors file to write")
      ->required()
      ->type_name("FILE");
  command.add_option("--to", arguments.format, kFormats + " (default: as stored)")
      ->type_name("FORMAT");
  command
      .add_option(
          "--rounding", arguments.rounding,
          "stochastic or nearest (default: stochastic, unless the output is finer than the base)")
      ->type_name("MODE");
  command.add_flag("--strict", arguments.strict, "Fail if any tensor of an adapter does not apply");
  command.footer(
      "Example:\n  flyweight merge flux1-dev.safetensors --lora style.safetensors:0.8 --to "
      "fp8_e4m3 -o styled.safetensors");
  command.callback([&] { run_merge(arguments); });
}

void add_convert(CLI::App& app, ConvertArguments& arguments) {
  CLI::App& command = *app.add_subcommand("convert", "Write a checkpoint in another format");
  command
      .add_option("input", arguments.input,
                  "A safetensors or GGUF file, a shard index or a model's folder")
      ->required()
      ->type_name("PATH");
  command.add_option("-o,--output", arguments.output, "The safetensors file to write")
      ->required()
      ->type_name("FILE");
  command.add_option("--to", arguments.format, kFormats)->required()->type_name("FORMAT");
  add_repeated(command, "--keep", arguments.keep, "NAME",
               "Leave tensors whose names contain this as precise as they are; may be repeated");
  command.footer(
      "Example:\n  flyweight convert flux1-dev.safetensors --to int8 -o flux1-int8.safetensors");
  command.callback([&] { run_convert(arguments); });
}

void add_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App& command = *app.add_subcommand("inspect", "Say what a checkpoint or an adapter holds");
  command.add_option("file", arguments.file, "A checkpoint, an adapter file or a PEFT folder")
      ->required()
      ->type_name("PATH");
  command
      .add_option("--against", arguments.against,
                  "Say which of the adapter's tensors would apply to this checkpoint")
      ->type_name("MODEL");
  command.add_flag("--json", arguments.json, "Print JSON");
  command.footer("Example:\n  flyweight inspect style.safetensors --against flux1-dev.safetensors");
  command.callback([&] { run_inspect(arguments); });
}

void add_plan(CLI::App& app, PlanArguments& arguments) {
  CLI::App& command =
      *app.add_subcommand("plan", "Say where a model's blocks would live and run within a budget");
  command.add_option("model", arguments.model, "A checkpoint, or a diffusers pipeline's folder")
      ->required()
      ->type_name("PATH");
  add_repeated(command, "--device", arguments.devices, "DEVICE",
               "Where to run; repeat it to split. It need not exist here");
  add_repeated(command, "--vram", arguments.vram, "SIZE",
               "Each GPU's budget; repeat it if they differ");
  command.add_option("--ram", arguments.ram, "The host's budget (default: what is available)")
      ->type_name("SIZE");
  command
      .add_option("--reserve", arguments.reserve,
                  "Room for activations (default: a quarter of the budget, up to 4GiB)")
      ->type_name("SIZE");
  command
      .add_option("--other-models", arguments.other_models,
                  "Room to leave on the first of several GPUs (default: 1.5GB)")
      ->type_name("SIZE");
  command.add_option("--quantize", arguments.quantize, "Plan for the model in this format")
      ->type_name("FORMAT");
  command.add_flag("--json", arguments.json, "Print JSON, with every block");
  command.footer(
      "Example:\n  flyweight plan flux1-dev-fp8.safetensors --device cuda:0 --vram 6GiB --ram "
      "8GiB");
  command.callback([&] { run_plan(arguments); });
}

int report(const std::string& message, int status) {
  std::cerr << "flyweight: " << printable(message) << '\n';
  return status;
}

}  // namespace

int run(std::vector<std::string> arguments) {
  CLI::App app("Flyweight runs diffusion models from 8-bit weights, with any stack of LoRAs.",
               "flyweight");
  app.set_version_flag("--version", version_text);
  app.require_subcommand(0, 1);
  GenerateArguments generate;
  add_generate(app, generate);
  MergeArguments merge;
  add_merge(app, merge);
  ConvertArguments convert;
  add_convert(app, convert);
  InspectArguments inspect;
  add_inspect(app, inspect);
  PlanArguments plan;
  add_plan(app, plan);
  try {
    // CLI11 would take the next argument for the missing value.
    for (auto empty = arguments.begin();
         (empty = std::find(empty, arguments.end(), "--prompt=")) != arguments.end();) {
      *empty = "";
      empty = arguments.insert(empty, "--prompt");
    }
    std::ranges::reverse(arguments);  // CLI11 takes them from the back
    app.parse(arguments);
    if (app.get_subcommands().empty())
      return report("name a command.\n\n" + app.help(), kWrongUsage);
    return std::cout.flush() ? 0 : report("cannot write to standard output", kFailed);
  } catch (const CLI::ParseError& error) {
    const int status = app.exit(error);
    std::cout.flush();
    return status == 0 ? 0 : kWrongUsage;
  } catch (const UsageError& error) {
    return report(error.what(), kWrongUsage);
  } catch (const std::filesystem::filesystem_error& error) {
    return report(error.path1().string() + ": " + reason_of(error), kFailed);
  } catch (const c10::Error& error) {
    return report(error.msg(), kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), kFailed);
  }
}

}  // namespace flyweight::cli
