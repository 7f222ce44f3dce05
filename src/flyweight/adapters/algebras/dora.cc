// DoRA: the patched weight's rows or columns are rescaled to trained lengths. Strength blends the
// result with the weight, which alone gives the weight back at zero.

#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cfloat>

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Dora : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "DoRA"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".dora_scale", "dora_scale"},
            {".lora_magnitude_vector", "magnitude"},
            {".lora_magnitude_vector.weight", "magnitude"},
            {".magnitude", "magnitude"}};
  }

  [[nodiscard]] bool reads_last() const override { return true; }

  void read(LayerTensors& layer) const override {
    std::vector<Patch>& patches = layer.weight_patches;
    const auto direction = std::ranges::find_if(patches, [](const Patch& patch) {
      return patch.algebra->additive() && !patch.algebra->follows_storage();
    });
    const bool lycoris = layer.has_all({"dora_scale"});
    if (direction == patches.end() || !(lycoris || layer.has_all({"magnitude"}))) return;
    const at::Tensor lengths = layer.take(lycoris ? "dora_scale" : "magnitude");
    // PEFT's [1, out, 1...] on convolutions looks like LyCORIS's input kind, and is not.
    const bool of_inputs =
        lycoris && lengths.dim() > 1 && lengths.size(0) == 1 && lengths.numel() > 1;
    *direction = {this,
                  {{of_inputs ? "input_lengths" : "output_lengths", lengths.flatten()}},
                  direction->scale,
                  {*direction}};
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    const Patch& direction = patch.parts.front();
    return direction.algebra->fits(direction, shape) &&
           patch.tensors.begin()->second.numel() == shape[axis(patch)];
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    const Patch& direction = patch.parts.front();
    const at::Tensor moved = direction.algebra->apply(direction, weight.clone(), 1);
    const at::Tensor gain = patch.as(patch.tensors.begin()->first, weight)
                                .div(lengths_along(moved, axis(patch)).clamp_min_(FLT_EPSILON));
    std::vector<std::int64_t> broadcast(weight.dim(), 1);
    broadcast[axis(patch)] = gain.numel();
    return weight.mul_(1 - strength).addcmul_(moved, gain.view(broadcast), strength);
  }

  [[nodiscard]] std::int64_t rank(const Patch& patch) const override {
    return patch.parts.front().algebra->rank(patch.parts.front());
  }

  [[nodiscard]] bool mixes_rows(const Patch& patch) const override { return axis(patch) == 1; }

 private:
  static std::int64_t axis(const Patch& patch) { return patch.has("input_lengths") ? 1 : 0; }

  static at::Tensor lengths_along(const at::Tensor& weight, std::int64_t axis) {
    if (axis == 0) return at::linalg_vector_norm(as_rows(weight), 2, {1});
    return weight.square().sum(0).view({weight.size(1), -1}).sum(1).sqrt_();
  }
};

const RegisteredAlgebra<Dora> kDora;

}  // namespace
}  // namespace flyweight
