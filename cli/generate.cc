#include <charconv>
#include <iostream>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/terminal.h"
#include "flyweight/io/json.h"
#include "flyweight/io/png.h"
#include "flyweight/io/text.h"
#include "flyweight/memory/size.h"
#include "flyweight/pipeline/flux_pipeline.h"

namespace flyweight::cli {
namespace {

namespace fs = std::filesystem;

/// In decimal, whatever it starts with.
template <class Number>
Number parse_number(const std::string& text, std::string_view option) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size()) return number;
  throw UsageError(c10::str(option, std::is_integral_v<Number> ? " takes a whole" : " takes a",
                            " number, not '", text, "'."));
}

template <class Number = std::int64_t>
std::optional<Number> parse_given(const std::optional<std::string>& text, std::string_view option) {
  return text ? std::optional(parse_number<Number>(*text, option)) : std::nullopt;
}

FluxOptions parse_options(const GenerateArguments& arguments) {
  FluxOptions options;
  for (const std::string& device : arguments.devices)
    options.resources.devices.push_back(parse_device(device));
  for (const std::string& size : arguments.vram)
    options.resources.vram_bytes.push_back(parse_size(size));
  if (arguments.ram) options.resources.ram_bytes = parse_size(*arguments.ram);
  if (arguments.type) {
    const std::optional<Format> format = format_named(*arguments.type);
    TORCH_CHECK_VALUE(format && !traits(*format).quantized(), "--dtype is f32, bf16 or f16, not '",
                      *arguments.type, "'. For 8-bit weights, use --quantize.");
    options.type = traits(*format).code_type;
  }
  if (arguments.quantize) options.quantize = parse_format(*arguments.quantize);
  options.matmul = parse_matmul(lower_case(arguments.matmul));
  return options;
}

/// Every seed of the first prompt, then of the next.
std::vector<PictureRequest> parse_requests(const GenerateArguments& arguments) {
  std::vector<PictureRequest> requests;
  for (const std::string& prompt : arguments.prompts) {
    if (!is_utf8(prompt))
      throw UsageError("the prompt is not UTF-8. Set the terminal's encoding to it.");
    for (const std::string& seed : arguments.seeds) {
      // torch reads a negative seed as its bits.
      const std::uint64_t number = seed.starts_with('-')
                                       ? parse_number<std::int64_t>(seed, "--seed")
                                       : parse_number<std::uint64_t>(seed, "--seed");
      requests.push_back(
          {prompt, number, parse_given(arguments.width, "--width"),
           parse_given(arguments.height, "--height"), parse_given(arguments.steps, "--steps"),
           parse_given<double>(arguments.guidance, "--guidance"), arguments.bypass_guidance,
           parse_given(arguments.t5_length, "--t5-length")});
    }
  }
  return requests;
}

/// Several pictures are numbered from one. Each place is tried now, not after minutes of work.
std::vector<fs::path> prepare_outputs(const fs::path& output, std::size_t pictures) {
  if (lower_case(output.extension().string()) != ".png") {
    throw UsageError("the output is a PNG file, so its name must end in .png, unlike " +
                     output.string() + ".");
  }
  std::vector<fs::path> paths;
  for (std::size_t i = 1; i <= pictures; ++i) {
    const std::string name = c10::str(output.stem().string(), '-', i, output.extension().string());
    const ReplacementFile trial(
        paths.emplace_back(pictures == 1 ? output : output.parent_path() / name));
  }
  return paths;
}

/// Pictures are shared, so they get no folder's name but the file's own.
std::string public_name(const fs::path& path) {
  const fs::path whole = fs::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).filename().string();
}

Metadata describe(const PictureRequest& request, const GenerateArguments& arguments,
                  const FluxOptions& options, const std::vector<AdapterUse>& loras) {
  Json json{{"version", FLYWEIGHT_VERSION},
            {"model", public_name(arguments.model)},
            {"prompt", request.prompt},
            {"seed", request.seed},
            {"width", *request.width},
            {"height", *request.height},
            {"steps", *request.steps},
            {"guidance", request.guidance ? Json(*request.guidance) : Json()},
            {"bypass_guidance", request.bypass_guidance},
            {"t5_length", *request.t5_length},
            {"dtype", traits(*format_of(*options.type)).name},
            {"quantize", options.quantize ? Json(traits(*options.quantize).name) : Json()},
            {"matmul", lower_case(arguments.matmul)},
            {"loras", Json::array()}};
  for (const auto& [key, path] : {std::pair{"t5", arguments.t5},
                                  {"clip", arguments.clip},
                                  {"vae", arguments.vae},
                                  {"base", arguments.base}}) {
    if (!path.empty()) json[key] = public_name(path);
  }
  for (const AdapterUse& lora : loras)
    json["loras"].push_back({{"file", public_name(lora.path)}, {"strength", lora.strength}});
  // The second form is what galleries and other programs look for.
  return {{"flyweight", json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace)},
          {"parameters",
           c10::str(request.prompt, "\nSteps: ", *request.steps, ", Sampler: Euler",
                    request.guidance ? c10::str(", Distilled CFG Scale: ", *request.guidance) : "",
                    ", Seed: ", request.seed, ", Size: ", *request.width, "x", *request.height,
                    ", Model: ", printable(public_name(arguments.model)))}};
}

void warn_of_dropped_tokens(const FluxPipeline& pipeline, const PictureRequest& request,
                            const std::string& which) {
  const auto [by_clip, by_t5] = pipeline.dropped_tokens(request);
  if (by_t5 > 0) {
    warn(c10::str(which, " is too long: T5 drops its last ", by_t5, " tokens, beyond the ",
                  *request.t5_length, " that --t5-length allows."));
  } else if (by_clip > 0) {
    warn(c10::str(which, " is too long for CLIP, which drops its last ", by_clip,
                  " tokens. T5 reads all of it."));
  }
}

at::Tensor generate_with_progress(FluxPipeline& pipeline, const PictureRequest& request,
                                  bool verbose) {
  std::optional<ProgressBar> bar;
  std::string_view current;
  auto start = std::chrono::steady_clock::now();
  const auto end_phase = [&] {
    bar.reset();
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> taken = now - std::exchange(start, now);
    if (verbose && !current.empty()) std::cerr << current << " took " << taken.count() << " s\n";
  };
  at::Tensor picture = pipeline.generate(
      request, [&](std::string_view phase, std::int64_t done, std::int64_t total) {
        if (phase != current) {
          end_phase();
          bar.emplace(std::string(current = phase));
        }
        bar->update(done, total);
      });
  end_phase();
  return picture;
}

}  // namespace

void run_generate(const GenerateArguments& arguments) {
  const FluxOptions options = as_usage([&] { return parse_options(arguments); });
  std::vector<PictureRequest> requests = parse_requests(arguments);
  std::vector<AdapterUse> loras;
  loras.reserve(arguments.loras.size());
  for (const std::string& lora : arguments.loras) loras.push_back(parse_lora(lora));
  const std::vector<fs::path> outputs = prepare_outputs(arguments.output, requests.size());

  FluxPipeline pipeline({arguments.model, arguments.t5, arguments.clip, arguments.vae,
                         arguments.tokenizers, arguments.base},
                        options);
  for (std::size_t i = 0; i < requests.size(); ++i) {
    requests[i] = as_usage([&] { return pipeline.completed(requests[i]); });
    if (i % arguments.seeds.size() != 0) continue;
    warn_of_dropped_tokens(pipeline, requests[i],
                           arguments.prompts.size() == 1
                               ? "the prompt"
                               : c10::str("prompt ", i / arguments.seeds.size() + 1));
  }
  for (std::size_t i = 0; i < loras.size(); ++i) {
    const AdapterReport report =
        pipeline.adapters().add(std::to_string(i), read_adapter(loras[i].path), loras[i].strength,
                                arguments.strict ? Matching::kAll : Matching::kSome);
    report_adapter(std::cerr, loras[i], report);
  }
  const Plan& plan = pipeline.plan(requests.front());
  std::string products;
  for (const auto& [path, count] : pipeline.paths(requests.front()))
    products += c10::str("\n  ", count, " layers: ", path);
  if (arguments.verbose) std::cerr << printable(plan.text()) << "\nProducts:" << products << '\n';
  if (options.matmul == Matmul::kFast && products.find("layers: 8-bit") == std::string::npos)
    warn("--matmul fast has no effect here:" + products);

  for (std::size_t i = 0; i < requests.size(); ++i) {
    write_png(outputs[i], generate_with_progress(pipeline, requests[i], arguments.verbose),
              describe(requests[i], arguments, pipeline.options(), loras));
    std::cout << printable(outputs[i].string()) << '\n' << std::flush;
  }
}

}  // namespace flyweight::cli
