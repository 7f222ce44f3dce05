// LoRA and LoCon: delta = scale * up * down.

#include "flyweight/adapters/algebras/lora.h"

#include <ATen/ops/eye.h>

#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

class Lora : public Algebra {
 public:
  [[nodiscard]] std::string_view name() const override { return "LoRA"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".lora_down.weight", "down"},
            {".lora_up.weight", "up"},
            {".lora_A.weight", "down"},
            {".lora_B.weight", "up"},
            {".lora_A", "down"},
            {".lora_B", "up"},
            {"_lora.down.weight", "down"},
            {"_lora.up.weight", "up"},
            {".lora.down.weight", "down"},
            {".lora.up.weight", "up"},
            {".lora_linear_layer.down.weight", "down"},
            {".lora_linear_layer.up.weight", "up"},
            {".down.weight", "down"},
            {".up.weight", "up"},
            {".lora_mid.weight", "mid"},
            {".lora_B.bias", "up_bias"},
            {".lora_embedding_A", "embedding_down"},
            {".lora_embedding_B", "embedding_up"}};
  }

  void read(LayerTensors& layer) const override {
    const bool embedding = layer.has_all({"embedding_down", "embedding_up"});
    if (!embedding && !layer.has_all({"down", "up"})) return;
    at::Tensor down = layer.take(embedding ? "embedding_down" : "down");
    const at::Tensor up = layer.take(embedding ? "embedding_up" : "up");
    check_factors(up, down);
    layer.transposed = layer.transposed || embedding;
    const std::int64_t rank = down.size(0);
    if (const at::Tensor mid = layer.take("mid"); mid.defined()) {
      check_product_size({rank, rank});
      down = tucker(mid, at::eye(rank, mid.options().dtype(at::kFloat)), down);
    }
    const double scale = layer.scale_for_rank(rank);
    layer.weight_patches.push_back(low_rank_patch(down, up, scale));
    if (const at::Tensor bias = layer.take("up_bias"); bias.defined()) {
      layer.bias_patches.push_back({&algebra_named("diff"), {{"diff", bias}}, scale});
    }
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    const at::IntArrayRef down = patch["down"].sizes();
    return is_matrix_of(shape, patch["up"].size(0), column_count(down)) &&
           (down.size() != shape.size() || down.slice(1) == shape.slice(1));
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    as_rows(weight).addmm_(patch.as("up", weight), as_rows(patch.as("down", weight)), 1,
                           strength * patch.scale);
    return weight;
  }

  [[nodiscard]] bool additive() const override { return true; }
  [[nodiscard]] std::int64_t rank(const Patch& patch) const override {
    return patch["down"].size(0);
  }
  [[nodiscard]] bool has_product(const Patch& /*patch*/, std::int64_t /*tokens*/) const override {
    return true;
  }
};

const RegisteredAlgebra<Lora> kLora;

}  // namespace

Patch low_rank_patch(const at::Tensor& down, const at::Tensor& up, double scale) {
  return {&kLora, {{"down", down.contiguous()}, {"up", as_rows(up).contiguous()}}, scale};
}

bool is_low_rank(const Patch& patch) { return patch.algebra == &kLora; }

}  // namespace flyweight
