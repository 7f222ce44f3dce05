#include "flyweight/models/vae.h"

#include <ATen/ops/empty.h>

#include "flyweight/ops/attention.h"

namespace flyweight {
namespace {

constexpr std::int64_t kFluxLatentChannels = 16;
constexpr std::int64_t kFluxWidth = 512;
constexpr std::int64_t kMostLevels = 8;

}  // namespace

VaeDecoder::GroupNorm::GroupNorm(const Scope& scope, std::int64_t channels, std::int64_t groups)
    : groups(groups), weight(scope, "weight", channels), bias(scope, "bias", channels) {
  TORCH_CHECK_VALUE(groups > 0 && channels % groups == 0, "In ", scope.source().path(), ", ",
                    channels, " channels are not ", groups, " whole groups.");
}

ChannelAffine VaeDecoder::GroupNorm::of(const FeatureMap& input, const MapStore& store) const {
  return group_norm_of(input, groups, weight, bias, store);
}

VaeDecoder::Resnet::Resnet(const Scope& scope, std::int64_t inputs, std::int64_t groups)
    : norm1(scope / "norm1", inputs, groups),
      conv1(scope / "conv1", inputs, scope.size("conv1.weight", 0), 3),
      norm2(scope / "norm2", conv1.outputs(), groups),
      conv2(scope / "conv2", conv1.outputs(), conv1.outputs(), 3) {
  if (inputs != conv1.outputs())
    conv_shortcut.emplace(scope / "conv_shortcut", inputs, conv1.outputs(), 1);
}

FeatureMap VaeDecoder::Resnet::operator()(const FeatureMap& input, const MapStore& store) const {
  const FeatureMap x = shared_by_two(input);
  // The middle is not worth the room that the result needs.
  const FeatureMap h =
      store.keep(convolved(silu_after(x, norm1.of(input, store)), conv1), /*copies=*/2);
  return store.keep(summed(convolved(silu_after(h, norm2.of(h, store)), conv2),
                           conv_shortcut ? convolved(x, *conv_shortcut) : x));
}

VaeDecoder::Attention::Attention(const Scope& scope, std::int64_t channels, std::int64_t groups)
    : group_norm(scope / "group_norm", channels, groups),
      to_q(scope / "to_q", channels, channels),
      to_k(scope / "to_k", channels, channels),
      to_v(scope / "to_v", channels, channels),
      to_out(scope / "to_out.0", channels, channels) {}

FeatureMap VaeDecoder::Attention::operator()(const FeatureMap& input, const MapStore& store) const {
  const at::Tensor x =
      input.rows(0, input.height).permute({0, 2, 3, 1}).reshape({-1, input.channels});
  const auto [scale, shift] = group_norm.of(input, store);
  const LinearInput h = shift.addcmul(x, scale).to(x.scalar_type());
  const at::Tensor q = to_q(h);
  const at::Tensor k = to_k(h);
  const at::Tensor y = to_out(attention(q, k, to_v(h), /*heads=*/1)).add_(x);
  return FeatureMap::of(
      y.view({1, input.height, input.width, input.channels}).permute({0, 3, 1, 2}));
}

VaeDecoder::VaeDecoder(const Scope& scope)
    : type_(scope.type()),
      latent_channels_(scope.size("decoder.conv_in.weight", 1)),
      scaling_factor_(scope.config().get<double>("scaling_factor").value_or(0.3611)),
      shift_factor_(scope.config()
                        .get<double>("shift_factor")
                        .value_or(scope.config().exists() ? 0 : 0.1159)),
      conv_in_(scope / "decoder.conv_in", latent_channels_, scope.size("decoder.conv_in.weight", 0),
               3) {
  const Config& config = scope.config();
  std::int64_t channels = conv_in_.outputs();
  TORCH_CHECK_VALUE(
      config.exists() || (latent_channels_ == kFluxLatentChannels && channels == kFluxWidth),
      scope.source().path(), " has ", latent_channels_, " latent channels and a width of ",
      channels, ", so it is not FLUX's VAE, and no config.json says how it scales its latents.");
  scope.require_config_agrees("latent_channels", latent_channels_);
  const auto widths = config.get<std::vector<std::int64_t>>("block_out_channels");
  TORCH_CHECK_VALUE(!widths || (!widths->empty() && widths->back() == channels),
                    config.path().string(), " is not the config of ", scope.source().path(),
                    ", which is ", channels, " wide.");
  const std::string activation = config.get<std::string>("act_fn").value_or("silu");
  TORCH_CHECK_VALUE(activation == "silu" || activation == "swish", config.path().string(),
                    " asks for the activation '", activation,
                    "', and Flyweight's VAE has only silu.");
  const std::int64_t groups = config.get<std::int64_t>("norm_num_groups").value_or(32);
  if (scope.has("post_quant_conv.weight")) {
    post_quant_conv_.emplace(scope / "post_quant_conv", latent_channels_, latent_channels_, 1);
  }

  const Scope middle = scope / "decoder.mid_block";
  for (const std::int64_t i : {0, 1}) {
    channels = middle_.emplace_back(middle / "resnets" / i, channels, groups).conv2.outputs();
    if (i == 0 && middle.has("attentions.0.to_q.weight"))
      attention_.emplace(middle / "attentions.0", channels, groups);
  }
  const Scope up = scope / "decoder.up_blocks";
  const std::int64_t levels = up.count("resnets.0.conv1.weight");
  TORCH_CHECK_VALUE(levels > 0 && levels <= kMostLevels, scope.source().path(),
                    " has a decoder of ", levels, " levels.");
  for (std::int64_t i = 0; i < levels; ++i) {
    Level& level = levels_.emplace_back(Level{channels});
    for (std::int64_t j = 0, count = (up / i / "resnets").count("conv1.weight"); j < count; ++j) {
      channels =
          level.resnets.emplace_back(up / i / "resnets" / j, channels, groups).conv2.outputs();
      level.widest_channels = std::max(level.widest_channels, channels);
    }
    if (i + 1 < levels)
      level.upsampler.emplace(up / i / "upsamplers.0.conv", channels, channels, 3);
  }
  norm_out_.emplace(scope / "decoder.conv_norm_out", channels, groups);
  conv_out_.emplace(scope / "decoder.conv_out", channels, 3, 3);
  scope.require_all_taken({"encoder.", "quant_conv."});
}

std::int64_t VaeDecoder::activation_bytes(std::int64_t height, std::int64_t width) const {
  // If nothing is stored, a band holds its input in every level, and grows by a row for each
  // convolution.
  std::int64_t values = 0;
  std::int64_t rows = FeatureMap::kBandRows + 2;
  for (std::int64_t i = std::ssize(levels_) - 1; i >= 0; --i) {
    rows += 4 * std::ssize(levels_[i].resnets) + 2;
    const std::int64_t band =
        std::min(std::max(rows, FeatureMap::kBandRows + 4), height << i) * (width << i);
    values = std::max(values, 5 * band * levels_[i].widest_channels);
    rows = rows / 2 + 2;
  }
  const std::int64_t whole = height * width * conv_in_.outputs();  // attention needs several
  const std::int64_t pixels = 3 * height * width * scale() * scale();
  return std::max(values + whole, 8 * whole) * static_cast<std::int64_t>(c10::elementSize(type_)) +
         3 * pixels;
}

std::int64_t VaeDecoder::least_map_bytes(std::int64_t height, std::int64_t width) const {
  // Computing maps again costs as the square of their number, so all but the last two levels' are
  // stored.
  const std::int64_t level = std::max<std::int64_t>(0, std::ssize(levels_) - 3);
  return 2 * (height << level) * (width << level) * levels_[level].widest_channels *
         static_cast<std::int64_t>(c10::elementSize(type_));
}

std::int64_t VaeDecoder::ample_map_bytes(std::int64_t height, std::int64_t width) const {
  std::int64_t values = 0;
  for (std::int64_t i = 0; i < std::ssize(levels_); ++i) {
    const Level& level = levels_[i];
    values =
        std::max(values, (height << i) * (width << i) *
                             (level.widest_channels + 2 * level.resnets.front().conv2.outputs()));
  }
  return values * static_cast<std::int64_t>(c10::elementSize(type_));
}

at::Tensor VaeDecoder::decode(const at::Tensor& latents, std::int64_t map_bytes,
                              const Progress& progress) const {
  std::int64_t done = 0;
  std::int64_t total = 2;
  for (const Level& level : levels_) total += std::ssize(level.resnets);
  const MapStore store(map_bytes, [&] {
    if (progress) progress(done, total);
  });

  at::Tensor z = latents.div(scaling_factor_).add_(shift_factor_).to(type_);
  if (post_quant_conv_) z = (*post_quant_conv_)(z);
  FeatureMap x = middle_[0](FeatureMap::of(conv_in_(z)), store);
  if (attention_) x = (*attention_)(x, store);
  x = middle_[1](x, store);
  for (const Level& level : levels_) {
    for (const Resnet& resnet : level.resnets) {
      ++done;
      x = resnet(x, store);
    }
    if (level.upsampler) x = store.keep(convolved(upsampled(x), *level.upsampler));
  }
  ++done;

  const at::Tensor pixels = at::empty({x.height, x.width, 3}, at::kByte);
  convolved(silu_after(x, norm_out_->of(x, store)), *conv_out_)
      .for_each_band([&](std::int64_t first, const at::Tensor& band) {
        const at::Tensor colours = band.squeeze(0).permute({1, 2, 0}).to(at::kCPU, at::kFloat);
        require_finite(colours, "The VAE");
        pixels.narrow(0, first, colours.size(0))
            .copy_(colours.mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_());
        store.tick();
      });
  if (progress) progress(total, total);
  return pixels;
}

}  // namespace flyweight
