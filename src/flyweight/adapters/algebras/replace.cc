// Whole tensors, which take the place of the model's at any strength but zero.

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Replace : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "set_weight"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".set_weight", "set_weight"},
            {".set_bias", "set_bias"},
            {".weight", "weight"},
            {".scale", "weight"},
            {".bias", "bias"}};
  }

  /// IA3 spells its vector `.weight` too.
  [[nodiscard]] bool reads_last() const override { return true; }

  void read(LayerTensors& layer) const override {
    // A replacement goes first: the layer's other patches were trained on top of it.
    const auto take = [&](const char* role, std::vector<Patch>& patches) {
      if (layer.has_all({role}))
        patches.insert(patches.begin(), {this, {{"value", layer.take(role)}}});
    };
    take(layer.has_all({"set_weight"}) ? "set_weight" : "weight", layer.weight_patches);
    take(layer.has_all({"set_bias"}) ? "set_bias" : "bias", layer.bias_patches);
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    return same_apart_from_ones(patch["value"].sizes(), shape);
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double /*strength*/) const override {
    return weight.copy_(patch["value"].reshape(weight.sizes()));
  }

  [[nodiscard]] bool follows_storage() const override { return true; }
};

const RegisteredAlgebra<Replace> kReplace;

}  // namespace
}  // namespace flyweight
