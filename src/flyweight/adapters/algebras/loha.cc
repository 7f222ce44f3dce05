// LoHa: delta = scale * (up1 * down1) ⊙ (up2 * down2).

#include <ATen/ops/eye.h>

#include "flyweight/adapters/algebra.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

class Loha : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "LoHa"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".hada_w1_a", "hada_a1"}, {".hada_w1_b", "hada_b1"}, {".hada_t1", "hada_t1"},
            {".hada_w2_a", "hada_a2"}, {".hada_w2_b", "hada_b2"}, {".hada_t2", "hada_t2"}};
  }

  void read(LayerTensors& layer) const override {
    if (!layer.has_all({"hada_a1", "hada_b1", "hada_a2", "hada_b2"})) return;
    Patch patch{this};
    for (const std::string n : {"1", "2"}) {
      at::Tensor up = layer.take("hada_a" + n);
      at::Tensor down = layer.take("hada_b" + n);
      if (const at::Tensor core = layer.take("hada_t" + n); core.defined()) {
        up = as_rows(up).t();
        check_product_size({up.size(1), up.size(1)});
        down = tucker(core, at::eye(up.size(1), core.options().dtype(at::kFloat)), down);
      }
      check_factors(up, down);
      patch.tensors["up" + n] = as_rows(up);
      patch.tensors["down" + n] = as_rows(down);
    }
    patch.scale = layer.scale_for_rank(rank(patch));
    layer.weight_patches.push_back(std::move(patch));
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    return is_matrix_of(shape, patch["up1"].size(0), patch["down1"].size(1)) &&
           is_matrix_of(shape, patch["up2"].size(0), patch["down2"].size(1));
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    const at::Tensor up1 = patch.as("up1", weight), down1 = patch.as("down1", weight);
    const at::Tensor up2 = patch.as("up2", weight), down2 = patch.as("down2", weight);
    const at::Tensor rows = as_rows(weight);
    // On the CPU each thread takes a run of rows, whose two products stay in its cache.
    constexpr std::int64_t kRunValues = 1 << 18;
    const std::int64_t run = 1 + (weight.is_cpu() ? kRunValues / (1 + rows.size(1)) : rows.size(0));
    run_tasks(kernels::ceil_div(rows.size(0), run), [&](std::int64_t i) {
      const auto part = [&](const at::Tensor& matrix) {
        return matrix.slice(0, i * run, (i + 1) * run);
      };
      part(rows).addcmul_(part(up1).mm(down1), part(up2).mm(down2), strength * patch.scale);
    });
    return weight;
  }

  [[nodiscard]] bool additive() const override { return true; }
  [[nodiscard]] std::int64_t rank(const Patch& patch) const override {
    return patch["down1"].size(0);
  }

  /// Compares multiplications. Making a matrix's value costs about as much as kMaking of them.
  [[nodiscard]] bool has_product(const Patch& patch, std::int64_t tokens) const override {
    constexpr double kMaking = 32;
    const auto size = [&](const char* role, int axis) {
      return static_cast<double>(patch[role].size(axis));
    };
    const double weight_values = size("up1", 0) * size("down1", 1);
    const double factor_values =
        size("up1", 1) * size("up2", 1) * (size("up1", 0) + size("down1", 1));
    return factor_values <= weight_values &&
           factor_values * (static_cast<double>(tokens) + kMaking) <=
               weight_values * (size("up1", 1) + size("up2", 1) + kMaking);
  }

  /// The delta is also a LoRA whose factors hold every product of a first and a second factor's.
  [[nodiscard]] at::Tensor product(const Patch& patch, const at::Tensor& input) const override {
    // Those products would underflow f16.
    const at::Tensor x = input.scalar_type() == at::kHalf ? input.to(at::kFloat) : input;
    const at::Tensor down = patch.as("down1", x).unsqueeze(1).mul(patch.as("down2", x));
    const at::Tensor up = patch.as("up1", x).unsqueeze(2).mul(patch.as("up2", x).unsqueeze(1));
    return x.mm(down.flatten(0, 1).t()).mul_(patch.scale).mm(up.flatten(1).t());
  }
};

const RegisteredAlgebra<Loha> kLoha;

}  // namespace
}  // namespace flyweight
