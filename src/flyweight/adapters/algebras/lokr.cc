// LoKr: delta = scale * kron(w1, w2), where w2 is full or is w2_a * w2_b.

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Lokr : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "LoKr"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".lokr_w1", "w1"}, {".lokr_w1_a", "w1_a"}, {".lokr_w1_b", "w1_b"},
            {".lokr_w2", "w2"}, {".lokr_w2_a", "w2_a"}, {".lokr_w2_b", "w2_b"},
            {".lokr_t2", "t2"}};
  }

  void read(LayerTensors& layer) const override {
    const bool w1_factored = layer.has_all({"w1_a", "w1_b"});
    const bool w2_factored = layer.has_all({"w2_a", "w2_b"});
    if (!(w1_factored || layer.has_all({"w1"})) || !(w2_factored || layer.has_all({"w2"}))) return;

    Patch patch{this};
    std::int64_t rank = 0;
    if (w1_factored) {
      const at::Tensor a = layer.take("w1_a").to(at::kFloat);
      const at::Tensor b = layer.take("w1_b").to(at::kFloat);
      check_factors(a, b);
      check_product_size({a.size(0), column_count(b.sizes())});
      rank = b.size(0);
      patch.tensors["w1"] = as_rows(a).mm(as_rows(b));
    } else {
      patch.tensors["w1"] = as_rows(layer.take("w1"));
    }
    if (w2_factored) {
      const at::Tensor a = layer.take("w2_a");
      const at::Tensor b = layer.take("w2_b");
      if (const at::Tensor core = layer.take("t2"); core.defined()) {
        patch.tensors["w2"] = as_rows(tucker(core, a, b));
      } else {
        check_factors(a, b);
        patch.tensors["w2_a"] = as_rows(a);
        patch.tensors["w2"] = as_rows(b);
      }
      rank = b.size(0);
    } else {
      patch.tensors["w2"] = as_rows(layer.take("w2"));
    }
    // With two full factors LyCORIS ignores alpha, and PEFT divides it by the configured rank.
    patch.scale =
        layer.scale_for_rank(rank == 0 && layer.alpha_from_config ? layer.configured_rank : rank);
    layer.weight_patches.push_back(std::move(patch));
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    const std::int64_t inner_rows = patch[patch.has("w2_a") ? "w2_a" : "w2"].size(0);
    return is_matrix_of(shape, patch["w1"].size(0) * inner_rows,
                        patch["w1"].size(1) * patch["w2"].size(1));
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    const at::Tensor w1 = patch.as("w1", weight);
    at::Tensor w2 = patch.as("w2", weight);
    if (patch.has("w2_a")) w2 = patch.as("w2_a", weight).mm(w2);
    weight.view({w1.size(0), w2.size(0), w1.size(1), w2.size(1)})
        .addcmul_(w1.unsqueeze(1).unsqueeze(3), w2.unsqueeze(1), strength * patch.scale);
    return weight;
  }

  [[nodiscard]] bool additive() const override { return true; }
  [[nodiscard]] bool has_product(const Patch& /*patch*/, std::int64_t /*tokens*/) const override {
    return true;
  }

  [[nodiscard]] std::int64_t rank(const Patch& patch) const override {
    return patch.has("w2_a") ? patch["w2"].size(0) : 0;
  }

  /// With each token's input folded to [J, Q], its output is w1 * input * w2ᵀ.
  [[nodiscard]] at::Tensor product(const Patch& patch, const at::Tensor& input) const override {
    const at::Tensor w1 = patch.as("w1", input).mul(patch.scale);
    const at::Tensor w2 = patch.as("w2", input);
    at::Tensor output = w1.matmul(input.unflatten(1, {w1.size(1), w2.size(1)}).matmul(w2.t()));
    if (patch.has("w2_a")) output = output.matmul(patch.as("w2_a", input).t());
    return output.flatten(1);
  }
};

const RegisteredAlgebra<Lokr> kLokr;

}  // namespace
}  // namespace flyweight
