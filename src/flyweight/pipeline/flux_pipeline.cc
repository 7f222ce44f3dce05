#include "flyweight/pipeline/flux_pipeline.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/pixel_shuffle.h>
#include <ATen/ops/pixel_unshuffle.h>
#include <ATen/ops/randn.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "flyweight/models/clip.h"
#include "flyweight/models/flux.h"
#include "flyweight/models/t5.h"
#include "flyweight/models/vae.h"
#include "flyweight/ops/linear.h"
#include "flyweight/pipeline/schedule.h"
#include "flyweight/quant/devices.h"
#include "flyweight/quant/output_recycler.h"

namespace flyweight {
namespace {

// Components, which are also stages, under the names that adapters use.
const std::string kClip = "text_encoder";
const std::string kT5 = "text_encoder_2";
const std::string kTransformer = "transformer";
const std::string kVae = "vae";

constexpr std::int64_t kPatch = 2;  ///< latent values along each side of a token
constexpr std::int64_t kMostSide = 8192;
constexpr std::int64_t kMostSteps = 1000;
constexpr std::int64_t kMostT5Tokens = 4096;

at::ScalarType usual_type(const std::vector<at::Device>& devices) {
  if (devices.front().is_cpu()) return at::kFloat;
  // Before Ampere, attention in bf16 holds all its logits at once: gigabytes at 1024 px.
  const auto lacks_bf16 = [](at::Device device) { return cuda_capability(device) / 10 == 7; };
  return std::ranges::any_of(devices, lacks_bf16) ? at::kHalf : at::kBFloat16;
}

FluxOptions checked(FluxOptions options) {
  options.resources = options.resources.checked();
  const at::ScalarType type = options.type.value_or(usual_type(options.resources.devices));
  TORCH_CHECK_VALUE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
                    "The compute type is f32, bf16 or f16, not ", type, ".");
  options.type = type;
  return options;
}

ModelSettings settings_for(const std::string& component, const FluxOptions& options) {
  ModelSettings settings{*options.type, options.quantize, options.matmul};
  // T5's and the VAE's values outgrow f16.
  if (settings.type == at::kHalf && (component == kT5 || component == kVae))
    settings.type = at::kFloat;
  // The encoders run once, and their few huge channels would leave 8 bits nothing for the rest.
  if (component != kTransformer) settings.matmul = Matmul::kPrecise;
  if (component == kVae) settings.quantize.reset();
  return settings;
}

std::vector<Component> adaptable_components() {
  return {{kTransformer, kTransformer + '.'}, {kClip, kClip + '.'}, {kT5, kT5 + '.'}};
}

void require_within(std::int64_t value, std::int64_t least, std::int64_t most,
                    std::string_view what) {
  TORCH_CHECK_VALUE(value >= least && value <= most, what, " is from ", least, " to ", most,
                    ", not ", value, ".");
}

/// Starts a phase.
Progress in_phase(std::string_view phase, const PhaseProgress& progress) {
  if (!progress) return {};
  progress(phase, 0, 1);
  return
      [phase, &progress](std::int64_t done, std::int64_t total) { progress(phase, done, total); };
}

}  // namespace

class FluxPipeline::Parts {
 public:
  Parts(const FluxFiles& files, const FluxOptions& given)
      : options(checked(given)),
        sources(find_sources(files)),
        flux(scope_of(sources.transformer, kTransformer)),
        clip(scope_of(sources.clip, kClip)),
        t5(scope_of(sources.t5, kT5)),
        vae(scope_of(sources.vae, kVae)),
        schedule(sources.scheduler, flux.has_guidance()),
        adapters(weights.parameters, adaptable_components(), weights.by_name) {
    const auto require_fit = [&](const ModelSource& part, std::int64_t gives, std::int64_t needed,
                                 const char* what) {
      TORCH_CHECK_VALUE(gives == needed, part.path(), " does not belong with ",
                        sources.transformer.path(), ": it has ", gives, " ", what,
                        ", and the transformer needs ", needed, ".");
    };
    require_fit(sources.t5, t5.width(), flux.text_width(), "features");
    require_fit(sources.clip, clip.width(), flux.pooled_width(), "features");
    require_fit(sources.vae, vae.latent_channels() * kPatch * kPatch, flux.channels(),
                "values in a patch");
  }

  /// Pixels along each side of a token.
  [[nodiscard]] std::int64_t token_side() const { return kPatch * vae.scale(); }

  [[nodiscard]] Tokens clip_tokens(const std::string& prompt) const {
    const Tokenizer& tokenizer = *sources.clip_tokenizer;
    return tokenizer.encode(
        prompt, std::min(clip.most_tokens(), tokenizer.most_tokens().value_or(clip.most_tokens())));
  }

  /// Makes new plans if the sizes or the adapters have changed.
  Stages& stages_for(const PictureRequest& request) {
    const std::array key{*request.width, *request.height, *request.steps, *request.t5_length,
                         adapters.membership_version()};
    if (stages_ && key == planned_for_) return *stages_;
    if (stages_) stages_->drain();
    conditioning_.reset();
    stages_.reset();

    const std::int64_t text_tokens = *request.t5_length;
    const std::int64_t tokens =
        text_tokens + *request.width * *request.height / (token_side() * token_side());
    const std::int64_t held = flux.conditioning_bytes(text_tokens, *request.steps);
    const std::int64_t height = *request.height / vae.scale();
    const std::int64_t width = *request.width / vae.scale();
    const auto stage = [&](const std::string& name, Stage::Use use, std::int64_t bytes,
                           std::int64_t held_bytes) {
      return Stage{name, weights.stages.at(name), use, bytes, held_bytes};
    };
    const std::array stages{
        stage(kClip, Stage::Use::kOnce, clip.activation_bytes(), 0),
        stage(kT5, Stage::Use::kOnce, t5.activation_bytes(text_tokens), 0),
        stage(Flux::kModulationStage, Stage::Use::kOnce, 8 * text_tokens * t5.width() + held / 8,
              held),
        stage(kTransformer, Stage::Use::kMain, flux.activation_bytes(tokens, options.matmul), held),
        stage(kVae, Stage::Use::kRepeated, vae.activation_bytes(height, width),
              held + vae.least_map_bytes(height, width))};
    planned_for_ = key;
    return stages_.emplace(stages, options.resources);
  }

  const Flux::Conditioning& condition(PictureRequest request, std::span<const double> sigmas,
                                      const Progress& progress) {
    request.seed = 0;
    if (conditioning_ && conditioned_for_ == std::pair(request, adapters.version()))
      return *conditioning_;
    conditioning_.reset();
    stages_->enter(kClip);
    const at::Tensor pooled = clip.pooled(clip_tokens(request.prompt).ids);
    require_finite(pooled, "The CLIP text encoder");
    stages_->enter(kT5);
    const at::Tensor text =
        t5.encode(sources.t5_tokenizer->encode(request.prompt, *request.t5_length).ids, progress);
    require_finite(text, "The T5 text encoder");

    std::vector<double> times;
    for (const double sigma : sigmas.first(sigmas.size() - 1))
      times.push_back(schedule.time_of(sigma));
    stages_->enter(Flux::kModulationStage);
    conditioned_for_ = {request, adapters.version()};
    return conditioning_.emplace(flux.condition(text, pooled, times, request.guidance));
  }

  /// From noise to latents, both [1, channels, height, width].
  at::Tensor sample(const at::Tensor& noise, const Flux::Conditioning& conditioning,
                    std::span<const double> sigmas, const Progress& progress) {
    // What is spare on a GPU says nothing about the host.
    const std::int64_t spare_bytes = stages_->enter(kTransformer);
    const OutputRecycler recycler(flux.device().is_cpu() ? spare_bytes : 0);
    const at::Tensor patches =
        at::pixel_unshuffle(noise, kPatch).squeeze(0);  // [channels, rows, columns]
    const Flux::Positions positions =
        flux.positions(conditioning.text.size(0), patches.size(1), patches.size(2));
    const at::Tensor image = patches.flatten(1).t().contiguous().to(flux.device());
    const std::int64_t steps = std::ssize(sigmas) - 1;
    for (std::int64_t step = 0; step < steps; ++step) {
      const auto after_block = [&](std::int64_t done, std::int64_t blocks) {
        if (progress) progress(step * blocks + done, steps * blocks);
      };
      image.add_(flux.velocity(image, conditioning, step, positions, after_block),
                 sigmas[step + 1] - sigmas[step]);
    }
    return at::pixel_shuffle(image.t().reshape(patches.sizes()).unsqueeze(0), kPatch);
  }

  at::Tensor decode(const at::Tensor& latents, const Progress& progress) {
    const std::int64_t least = vae.least_map_bytes(latents.size(2), latents.size(3));
    const std::int64_t ample = vae.ample_map_bytes(latents.size(2), latents.size(3));
    return vae.decode(latents, least + stages_->enter(kVae, ample - least), progress);
  }

  const FluxOptions options;
  const FluxSources sources;
  ModelWeights weights;
  const Flux flux;
  const Clip clip;
  const T5 t5;
  const VaeDecoder vae;
  const Schedule schedule;
  AdapterStack adapters;

 private:
  Scope scope_of(const ModelSource& source, const std::string& component) {
    return {source, component, settings_for(component, options), weights};
  }

  std::optional<Stages> stages_;
  std::array<std::int64_t, 5> planned_for_ = {};
  std::optional<Flux::Conditioning> conditioning_;
  std::pair<PictureRequest, std::int64_t> conditioned_for_;
};

FluxPipeline::FluxPipeline(const FluxFiles& files, const FluxOptions& options)
    : parts_(std::make_unique<Parts>(files, options)) {}
FluxPipeline::~FluxPipeline() = default;
FluxPipeline::FluxPipeline(FluxPipeline&&) noexcept = default;
FluxPipeline& FluxPipeline::operator=(FluxPipeline&&) noexcept = default;

AdapterStack& FluxPipeline::adapters() { return parts_->adapters; }
const FluxOptions& FluxPipeline::options() const { return parts_->options; }

PictureRequest FluxPipeline::completed(PictureRequest request) const {
  const bool is_dev = parts_->flux.has_guidance();
  const std::int64_t unit = parts_->token_side();
  const std::int64_t usual_side =
      request.width && request.height
          ? 0
          : parts_->sources.vae.config.get<std::int64_t>("sample_size").value_or(1024);
  for (const auto& [side, name] :
       {std::pair{&request.width, "The width"}, {&request.height, "The height"}}) {
    const std::int64_t pixels =
        side->emplace(side->value_or(std::max(unit, usual_side / unit * unit)));
    require_within(pixels, unit, kMostSide, name);
    TORCH_CHECK_VALUE(pixels % unit == 0, name, " must be a multiple of ", unit, ", such as ",
                      pixels / unit * unit, " or ", (pixels / unit + 1) * unit, ", not ", pixels,
                      ".");
  }
  require_within(request.steps.emplace(request.steps.value_or(is_dev ? 28 : 4)), 1, kMostSteps,
                 "The number of steps");
  const std::int64_t usual_length = is_dev ? 512 : 256;
  request.t5_length = request.t5_length.value_or(
      std::min(usual_length, parts_->sources.t5_tokenizer->most_tokens().value_or(usual_length)));
  require_within(*request.t5_length, 1, kMostT5Tokens, "The T5 length");

  TORCH_CHECK_VALUE(!request.guidance || !request.bypass_guidance,
                    "Guidance cannot be both given and bypassed.");
  TORCH_CHECK_VALUE(!request.guidance || is_dev,
                    "This model has no guidance embedder, like FLUX.1-schnell, so guidance would "
                    "have no effect. Leave it out.");
  if (is_dev && !request.bypass_guidance) request.guidance = request.guidance.value_or(3.5);
  TORCH_CHECK_VALUE(std::abs(request.guidance.value_or(0)) <= 1000,
                    "Guidance is a number such as 3.5, not ", *request.guidance, ".");
  return request;
}

FluxPipeline::Dropped FluxPipeline::dropped_tokens(const PictureRequest& request) const {
  return {
      parts_->clip_tokens(request.prompt).dropped,
      parts_->sources.t5_tokenizer->encode(request.prompt, *completed(request).t5_length).dropped};
}

std::map<std::string, std::int64_t> FluxPipeline::paths(const PictureRequest& given) {
  const PictureRequest request = completed(given);
  parts_->stages_for(request);
  const std::int64_t tokens =
      *request.width * *request.height / (parts_->token_side() * parts_->token_side());
  std::map<std::string, std::int64_t> counts;
  for (const ModelTensor& tensor : parts_->weights.stages.at(kTransformer)) {
    const Recipe outline = tensor.weight->recipe_outline();
    if (outline.shape.size() == 2)
      ++counts[choose_path(outline, *options().type, tokens, tensor.weight->stored()->device())
                   .text()];
  }
  return counts;
}

const Plan& FluxPipeline::plan(const PictureRequest& request) {
  return parts_->stages_for(completed(request)).plan(kTransformer);
}

at::Tensor FluxPipeline::generate(const PictureRequest& given, const PhaseProgress& progress) {
  const PictureRequest request = completed(given);
  parts_->stages_for(request);
  const c10::InferenceMode no_gradients;
  const std::int64_t scale = parts_->vae.scale();
  const at::Tensor noise =
      at::randn({1, parts_->vae.latent_channels(), *request.height / scale, *request.width / scale},
                at::detail::createCPUGenerator(request.seed), at::kFloat);
  const std::vector<double> sigmas =
      parts_->schedule.sigmas(*request.steps, noise.size(2) * noise.size(3) / (kPatch * kPatch));
  const Flux::Conditioning& conditioning =
      parts_->condition(request, sigmas, in_phase("encoding", progress));
  const at::Tensor latents =
      parts_->sample(noise, conditioning, sigmas, in_phase("sampling", progress));
  return parts_->decode(latents, in_phase("decoding", progress));
}

}  // namespace flyweight
