// FLUX.1 dev and schnell, from prompt to picture.
#pragma once

#include "flyweight/adapters/stack.h"
#include "flyweight/pipeline/flux_files.h"
#include "flyweight/pipeline/stages.h"

namespace flyweight {

struct FluxOptions {
  Resources resources = {};
  /// f32, bf16 or f16. By default f32 on the CPU and bf16 on a GPU, or f16 on one that lacks it.
  std::optional<at::ScalarType> type = std::nullopt;
  /// For the layers that `convert` would pick, where it is narrower than their own.
  std::optional<Format> quantize = std::nullopt;
  Matmul matmul = Matmul::kPrecise;
};

/// What is not given is the model's usual value.
struct PictureRequest {
  std::string prompt;
  std::uint64_t seed = 0;
  std::optional<std::int64_t> width = std::nullopt, height = std::nullopt;  ///< in pixels
  std::optional<std::int64_t> steps = std::nullopt;
  std::optional<double> guidance = std::nullopt;
  bool bypass_guidance = false;  ///< leaves its term out, as some fine-tunes were trained
  std::optional<std::int64_t> t5_length = std::nullopt;

  bool operator==(const PictureRequest&) const = default;
};

/// Progress of "encoding", "sampling" or "decoding". It may throw to stop the work.
using PhaseProgress =
    std::function<void(std::string_view phase, std::int64_t done, std::int64_t total)>;

/// For one thread at a time. Errors are c10::Error, std::invalid_argument for text and tokenizers,
/// and std::filesystem::filesystem_error.
class FluxPipeline {
 public:
  /// Reads headers and checks every shape. Weights are read when they are used.
  explicit FluxPipeline(const FluxFiles& files, const FluxOptions& options = {});
  ~FluxPipeline();
  FluxPipeline(FluxPipeline&&) noexcept;
  FluxPipeline& operator=(FluxPipeline&&) noexcept;

  /// On the transformer and both text encoders.
  [[nodiscard]] AdapterStack& adapters();

  /// With its devices and type filled in.
  [[nodiscard]] const FluxOptions& options() const;

  /// The request with the model's usual values filled in. Throws if it cannot be met.
  [[nodiscard]] PictureRequest completed(PictureRequest request) const;

  /// How many tokens of the prompt each encoder has no room for.
  struct Dropped {
    std::int64_t by_clip, by_t5;
  };
  [[nodiscard]] Dropped dropped_tokens(const PictureRequest& request) const;

  /// Where the transformer's blocks would live. Throws a BudgetError if any stage cannot fit.
  const Plan& plan(const PictureRequest& request);

  /// How many of the transformer's linear layers take each path, by LinearPath's text.
  std::map<std::string, std::int64_t> paths(const PictureRequest& request);

  /// uint8 [height, width, 3]. If only the seed differs from the last request, the prompt is not
  /// encoded again.
  at::Tensor generate(const PictureRequest& request, const PhaseProgress& progress = {});

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace flyweight
