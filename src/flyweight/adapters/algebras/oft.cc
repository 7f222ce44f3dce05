// OFT rotates runs of rows. BOFT does so in stages, with the rows shuffled as in a butterfly
// network.

#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_solve.h>

#include "flyweight/adapters/algebra.h"

namespace flyweight {
namespace {

class Oft : public Algebra {
 public:
  explicit Oft(bool butterfly = false) : butterfly_(butterfly) {}

  [[nodiscard]] std::string_view name() const override { return butterfly_ ? "BOFT" : "OFT"; }

  [[nodiscard]] std::vector<Spelling> spellings() const override {
    return {{".oft_blocks", "oft_blocks"}, {".rescale", "rescale"}};
  }

  void read(LayerTensors& layer) const override {
    if (!layer.has_all({"oft_blocks"}) || layer.tensors["oft_blocks"].dim() != (butterfly_ ? 4 : 3))
      return;
    const at::Tensor blocks = layer.take("oft_blocks").to(at::kDouble);
    TORCH_CHECK_VALUE(blocks.size(-1) == blocks.size(-2) && blocks.numel() > 0, "the blocks ",
                      blocks.sizes(), " are not square");
    at::Tensor skew = blocks.sub(blocks.mT());
    // Here alpha bounds the rotation. It is no scale.
    const double bound =
        layer.alpha.value_or(0) * static_cast<double>(blocks.size(-3) * blocks.size(-1));
    if (const auto size = skew.norm().item<double>(); 0 < bound && bound < size)
      skew.mul_(bound / size);
    const at::Tensor identity = at::eye(blocks.size(-1), skew.options());
    const at::Tensor rotation =
        at::linalg_solve(identity.sub(skew), identity.add(skew));  // Cayley's map

    Patch patch{this, {{"turn", rotation.sub(identity).to(at::kFloat)}}};
    if (layer.has_all({"rescale"})) patch.tensors["rescale"] = layer.take("rescale").flatten();
    layer.weight_patches.push_back(std::move(patch));
  }

  [[nodiscard]] bool fits(const Patch& patch, at::IntArrayRef shape) const override {
    const at::Tensor& turn = patch["turn"];
    const std::int64_t rows = turn.size(-3) * turn.size(-1);
    if (shape.size() < 2 || shape[0] != rows) return false;
    if (patch.has("rescale") && patch["rescale"].numel() != rows) return false;
    return !butterfly_ || (turn.size(-1) % 2 == 0 && turn.size(0) < 32 &&
                           rows % (turn.size(-1) << (turn.size(0) - 1)) == 0);
  }

  [[nodiscard]] at::Tensor apply(const Patch& patch, at::Tensor weight,
                                 double strength) const override {
    const at::Tensor turn = patch.as("turn", weight);
    const std::int64_t run = turn.size(-1);
    const at::Tensor rotation = at::eye(run, turn.options()).add(turn, strength);
    at::Tensor rows = as_rows(weight);
    const auto rotate = [&](const at::Tensor& by, const at::Tensor& matrix) {
      return by.bmm(matrix.reshape({by.size(0), run, rows.size(1)}));
    };
    if (!butterfly_) rows = rotate(rotation.mT(), rows).view(rows.sizes());
    for (std::int64_t stage = 0; butterfly_ && stage < turn.size(0); ++stage) {
      const std::int64_t span = (run << stage) / 2;
      const at::Tensor interleaved = rows.view({-1, 2, span, rows.size(1)}).transpose(1, 2);
      rows = rotate(rotation[stage], interleaved)
                 .view(interleaved.sizes())
                 .transpose(1, 2)
                 .reshape(rows.sizes());
    }
    if (patch.has("rescale")) {
      rows.mul_(patch.as("rescale", weight).sub(1).mul_(strength).add_(1).unsqueeze(1));
    }
    return rows.view(weight.sizes());
  }

  [[nodiscard]] bool mixes_rows(const Patch& /*patch*/) const override { return true; }

 private:
  bool butterfly_;
};

struct Boft : Oft {
  Boft() : Oft(/*butterfly=*/true) {}
};

const RegisteredAlgebra<Oft> kOft;
const RegisteredAlgebra<Boft> kBoft;

}  // namespace
}  // namespace flyweight
