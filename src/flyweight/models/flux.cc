#include "flyweight/models/flux.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace flyweight {
namespace {

constexpr double kLongestPeriod = 10000;
constexpr std::int64_t kTimeFeatures = 256;

/// Falling from one towards 1 / kLongestPeriod: [count].
at::Tensor frequencies(std::int64_t count, at::ScalarType type) {
  return at::arange(count, type).mul_(-std::log(kLongestPeriod)).div_(count).exp_();
}

/// [times, kTimeFeatures].
at::Tensor time_features(std::span<const double> times) {
  const at::Tensor angles = at::tensor(at::ArrayRef(times.data(), times.size()))
                                .to(at::kFloat)
                                .outer(frequencies(kTimeFeatures / 2, at::kFloat));
  return at::cat({angles.cos(), angles.sin()}, 1);
}

FluxSizes read_sizes(const Scope& scope) {
  TORCH_CHECK_VALUE(!scope.has("distilled_guidance_layer.in_proj.weight"), scope.source().path(),
                    " is Chroma, which is not FLUX.1.");
  const Scope first_double = scope / "transformer_blocks.0";
  const Scope first_single = scope / "single_transformer_blocks.0";
  const bool has_double = first_double.has("attn.norm_q.weight");
  const FluxSizes sizes{scope.size("x_embedder.weight", 0),
                        (has_double ? first_double : first_single).size("attn.norm_q.weight", 0),
                        has_double ? first_double.size("ff.net.0.proj.weight", 0)
                                   : first_single.size("proj_mlp.weight", 0)};
  TORCH_CHECK_VALUE(sizes.width % sizes.head_width == 0, "In ", scope.source().path(),
                    ", a width of ", sizes.width, " is not whole heads of ", sizes.head_width, ".");
  return sizes;
}

std::vector<std::int64_t> read_axis_widths(const Scope& scope, std::int64_t head_width) {
  const std::vector<std::int64_t> widths = scope.config()
                                               .get<std::vector<std::int64_t>>("axes_dims_rope")
                                               .value_or(std::vector<std::int64_t>{16, 56, 56});
  const auto fits = [&](std::int64_t width) {
    return width >= 0 && width <= head_width && width % 2 == 0;
  };
  TORCH_CHECK_VALUE(widths.size() == 3 && std::ranges::all_of(widths, fits) &&
                        std::reduce(widths.begin(), widths.end()) == head_width,
                    scope.source().path(), " has heads of ", head_width, ", which the rotary axes ",
                    at::IntArrayRef(widths),
                    " do not fill. It needs a config.json with its axes_dims_rope.");
  return widths;
}

/// Notes a number for each block that is finite only if the block's output is.
class Watch {
 public:
  /// A device is not waited for, so it is known only for the CPU whether all is well so far.
  bool observe(const at::Tensor& state) {
    sums_.push_back(state.sum(at::kFloat));
    return !state.is_cpu() || std::isfinite(sums_.back().item<float>());
  }

  [[nodiscard]] std::optional<std::int64_t> first_fault() {
    for (at::Tensor& sum : sums_) sum = sum.to(sums_.front().device());
    const at::Tensor faults = at::stack(sums_).cpu().isfinite().logical_not_().nonzero();
    return faults.numel() == 0 ? std::nullopt : std::optional(faults[0].item<std::int64_t>());
  }

 private:
  std::vector<at::Tensor> sums_;
};

}  // namespace

Flux::Embedder::Embedder(const Scope& scope, std::int64_t inputs, std::int64_t width)
    : linear_1(scope / "linear_1", inputs, width), linear_2(scope / "linear_2", width, width) {}

at::Tensor Flux::Embedder::operator()(const at::Tensor& input) const {
  return linear_2(activate(linear_1(input), kSilu));
}

Flux::Flux(const Scope& scope)
    : type_(scope.type()),
      sizes_(read_sizes(scope)),
      channels_(scope.size("proj_out.weight", 0)),
      text_width_(scope.size("context_embedder.weight", 1)),
      pooled_width_(scope.size("time_text_embed.text_embedder.linear_1.weight", 1)),
      axis_widths_(read_axis_widths(scope, sizes_.head_width)),
      context_embedder_(scope.in_stage(kModulationStage) / "context_embedder", text_width_,
                        sizes_.width),
      timestep_embedder_(scope.in_stage(kModulationStage) / "time_text_embed.timestep_embedder",
                         kTimeFeatures, sizes_.width),
      text_embedder_(scope.in_stage(kModulationStage) / "time_text_embed.text_embedder",
                     pooled_width_, sizes_.width),
      x_embedder_(scope / "x_embedder", scope.size("x_embedder.weight", 1), sizes_.width) {
  TORCH_CHECK_VALUE(scope.size("x_embedder.weight", 1) == channels_, scope.source().path(),
                    " takes ", scope.size("x_embedder.weight", 1), " channels and gives ",
                    channels_,
                    ", so it is a Fill, Canny or Depth model and needs a control image.");
  const std::int64_t width = sizes_.width;
  const Scope once = scope.in_stage(kModulationStage);
  if (const Scope guidance = once / "time_text_embed.guidance_embedder";
      guidance.has("linear_1.weight")) {
    guidance_embedder_.emplace(guidance, kTimeFeatures, width);
  }
  for (std::int64_t i = 0, count = (scope / "transformer_blocks").count("attn.to_q.weight");
       i < count; ++i) {
    double_blocks_.emplace_back(scope / "transformer_blocks" / i, sizes_);
    modulation_layers_.emplace_back(once / "transformer_blocks" / i / "norm1.linear", width,
                                    6 * width);
    modulation_layers_.emplace_back(once / "transformer_blocks" / i / "norm1_context.linear", width,
                                    6 * width);
  }
  for (std::int64_t i = 0, count = (scope / "single_transformer_blocks").count("attn.to_q.weight");
       i < count; ++i) {
    single_blocks_.emplace_back(scope / "single_transformer_blocks" / i, sizes_);
    modulation_layers_.emplace_back(once / "single_transformer_blocks" / i / "norm.linear", width,
                                    3 * width);
  }
  modulation_layers_.emplace_back(once / "norm_out.linear", width, 2 * width);
  proj_out_.emplace(scope / "proj_out", width, channels_);
  scope.require_all_taken();

  // A file that lacks its last blocks is otherwise just a smaller model.
  if (scope.source().config_is_borrowed) return;
  scope.require_config_agrees("num_layers", std::ssize(double_blocks_));
  scope.require_config_agrees("num_single_layers", std::ssize(single_blocks_));
}

Flux::Conditioning Flux::condition(const at::Tensor& text, const at::Tensor& pooled,
                                   std::span<const double> times,
                                   std::optional<double> guidance) const {
  const auto here = [&](const at::Tensor& tensor) {
    return tensor.to(context_embedder_.device(), type_);
  };
  Conditioning result{context_embedder_(here(text)), {}};
  const at::Tensor vector = timestep_embedder_(here(time_features(times)));
  vector.add_(text_embedder_(here(pooled)));
  if (guidance && guidance_embedder_) {
    vector.add_((*guidance_embedder_)(here(time_features(std::array{1000 * *guidance}))));
  }
  const LinearInput activated = activate(vector, kSilu);
  for (const Linear& layer : modulation_layers_) result.modulations.push_back(layer(activated));
  return result;
}

Flux::Positions Flux::positions(std::int64_t text_tokens, std::int64_t rows,
                                std::int64_t columns) const {
  const at::Tensor index = at::arange(rows * columns, at::kDouble);
  const std::array coordinates{index.mul(0), index.floor_divide(columns), index.remainder(columns)};
  std::vector<at::Tensor> angles;
  angles.reserve(coordinates.size());
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    angles.push_back(at::cat({at::zeros({text_tokens}, at::kDouble), coordinates[axis]})
                         .outer(frequencies(axis_widths_[axis] / 2, at::kDouble)));
  }
  Positions turns;
  const auto add = [&](const auto& block) {
    const bool moves = turns.empty() || turns.back().cosines.device() != block.device();
    turns.push_back(moves ? Turns::by(at::cat(angles, 1), block.device()) : turns.back());
  };
  std::ranges::for_each(double_blocks_, add);
  std::ranges::for_each(single_blocks_, add);
  return turns;
}

std::string Flux::block_name(std::int64_t index) const {
  const std::int64_t doubles = std::ssize(double_blocks_);
  if (index < 0) return "the input layers";
  if (index < doubles) return c10::str("double block ", index);
  return index < doubles + std::ssize(single_blocks_) ? c10::str("single block ", index - doubles)
                                                      : "the last layer";
}

at::Tensor Flux::velocity(const at::Tensor& image, const Conditioning& conditioning,
                          std::int64_t step, const Positions& positions,
                          const Progress& progress) const {
  const std::int64_t text_tokens = conditioning.text.size(0);
  const std::int64_t doubles = std::ssize(double_blocks_);
  at::Tensor x = at::cat({conditioning.text, x_embedder_(image.to(device(), type_))});
  auto next = conditioning.modulations.begin();
  const auto next_modulation = [&] { return (*next++)[step].to(x.device()); };

  Watch watch;
  bool is_sound = watch.observe(x);
  for (std::int64_t i = 0; is_sound && i < std::ssize(positions); ++i) {
    x = x.to(positions[i].cosines.device());
    const at::Tensor modulation = next_modulation();
    if (i < doubles) {
      double_blocks_[i](x, text_tokens, modulation, next_modulation(), positions[i]);
    } else {
      single_blocks_[i - doubles](x, modulation, positions[i]);
    }
    is_sound = watch.observe(x);
    if (progress) progress(i + 1, std::ssize(positions));
  }
  if (is_sound) {
    x = x.narrow(0, text_tokens, image.size(0)).to(device());
    const std::vector<at::Tensor> scale_and_shift = next_modulation().chunk(2);
    x = (*proj_out_)(Modulation{scale_and_shift[1], scale_and_shift[0], {}}(x, {}));
    watch.observe(x);
  }
  const std::optional<std::int64_t> fault = watch.first_fault();
  TORCH_CHECK(!fault, "NaN or infinity appeared at step ", step + 1, " of ",
              conditioning.modulations.front().size(0), ", in ", block_name(fault.value_or(0) - 1),
              ". A weight or an adapter may be damaged, or a strength too high",
              type_ == at::kHalf ? "; or use bf16 or f32, which have more range than f16." : ".");
  return x;
}

std::int64_t Flux::activation_bytes(std::int64_t tokens, Matmul matmul) const {
  const auto [width, head_width, mlp_width] = sizes_;
  const auto value_bytes = static_cast<std::int64_t>(c10::elementSize(type_));
  // A fast product also holds its rounded input and its unscaled sums.
  const std::int64_t fast_bytes = matmul == Matmul::kFast ? 2 * width + 4 * mlp_width : 0;
  return tokens * (value_bytes * std::max(9 * width, 4 * width + 2 * mlp_width) + fast_bytes +
                   4 * (2 * head_width + 4 * channels_));
}

std::int64_t Flux::conditioning_bytes(std::int64_t text_tokens, std::int64_t steps) const {
  const std::int64_t vectors = 12 * std::ssize(double_blocks_) + 3 * std::ssize(single_blocks_) + 2;
  return (text_tokens + steps * vectors) * sizes_.width *
         static_cast<std::int64_t>(c10::elementSize(type_));
}

}  // namespace flyweight
