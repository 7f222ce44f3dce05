// The elementwise work of a transformer, each step in one pass over memory. Tensors are
// [tokens, width] or [width], on one device, and no gradients are taken.
#pragma once

#include "flyweight/ops/linear_input.h"

namespace flyweight {

/// The 8-bit form that the next linear layer wants, to be written in the same pass.
using NextFormat = std::optional<TokenFormat>;

struct Norm {
  bool centres = true;  ///< LayerNorm, or else RMS norm
  double epsilon = 1e-6;
  double scale_offset = 0;
};

/// norm(input) * (scale_offset + scale) + shift. `shift` may be undefined.
LinearInput normalize(const at::Tensor& input, Norm norm, const at::Tensor& scale,
                      const at::Tensor& shift, NextFormat next = {});

/// x * sigmoid(linear * x + cubic * x³).
struct Activation {
  double linear, cubic;
};

constexpr Activation kSilu{1, 0};
constexpr Activation kQuickGelu{1.702, 0};
constexpr Activation kTanhGelu{1.5957691216057308, 1.5957691216057308 * 0.044715};

struct ActivationExtras {
  at::Tensor gate = {};    ///< multiplies the result
  at::Tensor prefix = {};  ///< columns to put before the result
  at::Tensor scale = {},
             shift = {};  ///< [width]; the input is first multiplied by one and added to the other
};

LinearInput activate(const at::Tensor& input, Activation activation,
                     const ActivationExtras& extras = {}, NextFormat next = {});

/// For each token, the angle by which each adjacent pair of a head's values turns.
struct Turns {
  at::Tensor cosines, sines;  ///< as kernels::TurnHeads takes them

  /// `angles` is [tokens, head width / 2].
  static Turns by(const at::Tensor& angles, at::Device device);

  [[nodiscard]] Turns of_tokens(std::int64_t first, std::int64_t count) const {
    return {cosines.narrow(0, first, count), sines.narrow(0, first, count)};
  }
};

/// Fills `output`, which may be the input, with each head turned by its token's angles. If `weight`
/// is defined, the head's RMS norm times it is what turns.
void normalize_and_turn(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                        const Turns& turns, const at::Tensor& output);

/// Fills `output`, which may be the state, with state + gate * update.
void add_gated(const at::Tensor& state, const at::Tensor& gate, const at::Tensor& update,
               const at::Tensor& output);

}  // namespace flyweight
