#pragma once

#include "flyweight/models/flux_blocks.h"

namespace flyweight {

/// FLUX.1's transformer.
class Flux {
 public:
  /// The stage of the weights that never see the image.
  static constexpr const char* kModulationStage = "modulation";

  explicit Flux(const Scope& scope);

  /// All that a picture's steps need besides the image.
  struct Conditioning {
    at::Tensor text;  ///< [text tokens, width]
    std::vector<at::Tensor>
        modulations;  ///< [steps, n * width] from each modulation layer, in order
  };

  /// `text` is T5's [tokens, text width], and `pooled` CLIP's [1, pooled width]. `times` run from
  /// 1000 down. Without `guidance` its term is left out, which is not the same as guidance 0.
  [[nodiscard]] Conditioning condition(const at::Tensor& text, const at::Tensor& pooled,
                                       std::span<const double> times,
                                       std::optional<double> guidance) const;

  /// The turns of text tokens and then of a grid of image tokens, on each device that runs a block.
  using Positions = std::vector<Turns>;
  [[nodiscard]] Positions positions(std::int64_t text_tokens, std::int64_t rows,
                                    std::int64_t columns) const;

  /// The velocity at one step, for an image of [tokens, channels]. Throws if a block's output is
  /// not finite; on a GPU, only once the step has ended. Progress is in blocks.
  [[nodiscard]] at::Tensor velocity(const at::Tensor& image, const Conditioning& conditioning,
                                    std::int64_t step, const Positions& positions,
                                    const Progress& progress = {}) const;

  [[nodiscard]] bool has_guidance() const { return guidance_embedder_.has_value(); }
  [[nodiscard]] std::int64_t channels() const { return channels_; }
  [[nodiscard]] std::int64_t text_width() const { return text_width_; }
  [[nodiscard]] std::int64_t pooled_width() const { return pooled_width_; }
  [[nodiscard]] at::Device device() const { return x_embedder_.device(); }

  /// The most that one step, or one picture's conditioning, holds at a time.
  [[nodiscard]] std::int64_t activation_bytes(std::int64_t tokens, Matmul matmul) const;
  [[nodiscard]] std::int64_t conditioning_bytes(std::int64_t text_tokens, std::int64_t steps) const;

 private:
  struct Embedder {
    Embedder(const Scope& scope, std::int64_t inputs, std::int64_t width);
    at::Tensor operator()(const at::Tensor& input) const;
    Linear linear_1, linear_2;
  };

  [[nodiscard]] std::string block_name(std::int64_t index) const;

  at::ScalarType type_;
  FluxSizes sizes_;
  std::int64_t channels_, text_width_, pooled_width_;
  std::vector<std::int64_t> axis_widths_;  ///< the parts of a head that turn with each coordinate
  Linear context_embedder_;
  Embedder timestep_embedder_, text_embedder_;
  std::optional<Embedder> guidance_embedder_;
  std::vector<Linear> modulation_layers_;
  Linear x_embedder_;
  std::vector<DoubleBlock> double_blocks_;
  std::vector<SingleBlock> single_blocks_;
  std::optional<Linear> proj_out_;
};

}  // namespace flyweight
