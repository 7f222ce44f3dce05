// GLoRA: delta = scale * (weight * a1 * a2 + b1 * b2), the first product over the input axis.

#include "flyweight/adapters/algebra.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

class Glora : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "GLoRA"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".a1.weight", "a1"}, {".a2.weight", "a2"}, {".b1.weight", "b1"}, {".b2.weight", "b2"}};
  }

  void read(LayerTensors& layer) const override {
    if (!layer.has_all({"a1", "a2", "b1", "b2"})) return;
    Patch patch{this};
    for (const char* role : {"a1", "a2", "b1", "b2"})
      patch.tensors[role] = as_rows(layer.take(role));
    const auto pairs_up = [&](const std::string& left, const std::string& right) {
      const std::int64_t inner = patch["a" + right].size(0);
      return patch["a" + left].size(1) == inner && patch["b" + left].size(1) == inner &&
             patch["b" + right].size(0) == inner;
    };
    // Older LyCORIS numbered each pair the other way round. If both ways fit, the rank is the
    // smaller size.
    if (pairs_up("2", "1") && (!pairs_up("1", "2") || patch["a1"].size(0) < patch["a1"].size(1))) {
      std::swap(patch.tensors["a1"], patch.tensors["a2"]);
      std::swap(patch.tensors["b1"], patch.tensors["b2"]);
    }
    check_factors(patch["a1"], patch["a2"]);
    check_factors(patch["b1"], patch["b2"]);
    patch.scale = layer.scale_for_rank(rank(patch));
    layer.weight_patches.push_back(std::move(patch));
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    const std::int64_t inputs = patch["a1"].size(0);
    return is_matrix_of(shape, patch["b1"].size(0), patch["b2"].size(1)) &&
           inputs == patch["a2"].size(1) && (inputs == shape[1] || inputs == column_count(shape));
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    const double gain = strength * patch.scale;
    // [out, kernel, in]. The long sum is in f64, so that how threads divide it cannot show.
    const at::Tensor inputs_last = weight.view({weight.size(0), patch["a1"].size(0), -1}).mT();
    const at::Tensor wide = inputs_last.to(at::kDouble);
    const at::Tensor hidden = wide.matmul(patch.as("a1", wide)).to(weight.scalar_type());
    inputs_last.add_(hidden.matmul(patch.as("a2", weight)), gain);
    as_rows(weight).addmm_(patch.as("b1", weight), patch.as("b2", weight), 1, gain);
    return weight;
  }

  [[nodiscard]] std::int64_t rank(const Patch& patch) const override { return patch["a2"].size(0); }
};

const RegisteredAlgebra<Glora> kGlora;

}  // namespace
}  // namespace flyweight
