// Plain differences, which alpha never scales.

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Diff : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "diff"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".diff", "diff"}, {".w_norm", "diff"}, {".diff_b", "diff_b"}, {".b_norm", "diff_b"}};
  }

  void read(LayerTensors& layer) const override {
    if (layer.has_all({"diff"}))
      layer.weight_patches.push_back({this, {{"diff", layer.take("diff")}}});
    if (layer.has_all({"diff_b"}))
      layer.bias_patches.push_back({this, {{"diff", layer.take("diff_b")}}});
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    return same_apart_from_ones(patch["diff"].sizes(), shape);
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    return weight.add_(patch.as("diff", weight).reshape(weight.sizes()), strength * patch.scale);
  }

  [[nodiscard]] bool additive() const override { return true; }
  [[nodiscard]] bool follows_storage() const override { return true; }
};

const RegisteredAlgebra<Diff> kDiff;

}  // namespace
}  // namespace flyweight
