#pragma once

#include "flyweight/models/feature_map.h"

namespace flyweight {

/// The decoder of FLUX's autoencoder.
class VaeDecoder {
 public:
  explicit VaeDecoder(const Scope& scope);

  /// From latents [1, channels, height, width] to uint8 pixels [height * scale, width * scale, 3]
  /// on the CPU. More `map_bytes` make it faster; the picture stays the same.
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents, std::int64_t map_bytes,
                                  const Progress& progress = {}) const;

  [[nodiscard]] std::int64_t latent_channels() const { return latent_channels_; }
  /// Pixels for each latent value, along one side.
  [[nodiscard]] std::int64_t scale() const { return std::int64_t{1} << (levels_.size() - 1); }

  /// For latents of this size: what its bands take, and the least and the most that it stores of
  /// maps.
  [[nodiscard]] std::int64_t activation_bytes(std::int64_t height, std::int64_t width) const;
  [[nodiscard]] std::int64_t least_map_bytes(std::int64_t height, std::int64_t width) const;
  [[nodiscard]] std::int64_t ample_map_bytes(std::int64_t height, std::int64_t width) const;

 private:
  struct GroupNorm {
    GroupNorm(const Scope& scope, std::int64_t channels, std::int64_t groups);
    [[nodiscard]] ChannelAffine of(const FeatureMap& input, const MapStore& store) const;

    std::int64_t groups;
    Vector weight, bias;
  };

  struct Resnet {
    Resnet(const Scope& scope, std::int64_t inputs, std::int64_t groups);
    FeatureMap operator()(const FeatureMap& input, const MapStore& store) const;

    GroupNorm norm1;
    Convolution conv1;
    GroupNorm norm2;
    Convolution conv2;
    std::optional<Convolution> conv_shortcut;
  };

  struct Attention {
    Attention(const Scope& scope, std::int64_t channels, std::int64_t groups);
    FeatureMap operator()(const FeatureMap& input, const MapStore& store) const;

    GroupNorm group_norm;
    Linear to_q, to_k, to_v, to_out;
  };

  struct Level {
    std::int64_t widest_channels = 0;
    std::vector<Resnet> resnets = {};
    std::optional<Convolution> upsampler = std::nullopt;
  };

  at::ScalarType type_;
  std::int64_t latent_channels_;
  double scaling_factor_, shift_factor_;
  std::optional<Convolution> post_quant_conv_;
  Convolution conv_in_;
  std::vector<Resnet> middle_;
  std::optional<Attention> attention_;
  std::vector<Level> levels_;
  std::optional<GroupNorm> norm_out_;
  std::optional<Convolution> conv_out_;
};

}  // namespace flyweight
