// IA3: rows or columns are multiplied by 1 + strength * gain.

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Ia3 : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "IA3"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".on_input", "on_input"}, {".ia3_l", "multiplier"}};
  }

  void read(LayerTensors& layer) const override {
    if (layer.has_all({"on_input", "weight"})) {
      const at::Tensor flag = layer.take("on_input");
      TORCH_CHECK_VALUE(flag.numel() == 1, "on_input is not one number");
      const bool on_input = flag.item<double>() != 0;
      layer.weight_patches.push_back(make(layer.take("weight"), on_input));
    }
    if (layer.has_all({"multiplier"})) {  // PEFT's, which on the output side scales the bias too
      const at::Tensor gain = layer.take("multiplier").to(at::kFloat).sub(1);
      const bool on_input =
          gain.dim() == 2 ? gain.size(0) == 1 && gain.size(1) > 1 : layer.configured_feedforward;
      layer.weight_patches.push_back(make(gain, on_input));
      if (!on_input) layer.bias_patches.push_back(make(gain, false));
    }
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    return std::ssize(shape) > axis(patch) &&
           patch.tensors.begin()->second.numel() == shape[axis(patch)];
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    std::vector<std::int64_t> broadcast(weight.dim(), 1);
    broadcast[axis(patch)] = weight.size(axis(patch));
    const at::Tensor gain = patch.as(patch.tensors.begin()->first, weight).view(broadcast);
    return weight.mul_(gain.mul(strength).add_(1));
  }

  [[nodiscard]] std::optional<std::int64_t> gain_axis(const Patch& patch) const override {
    return axis(patch);
  }

  [[nodiscard]] bool keeps_zero() const override { return true; }

 private:
  [[nodiscard]] Patch make(const at::Tensor& gain, bool on_input) const {
    return {this, {{on_input ? "input_gain" : "output_gain", gain.flatten()}}};
  }

  static std::int64_t axis(const Patch& patch) { return patch.has("input_gain") ? 1 : 0; }
};

const RegisteredAlgebra<Ia3> kIa3;

}  // namespace
}  // namespace flyweight
