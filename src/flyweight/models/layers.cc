#include "flyweight/models/layers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/tensor.h>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/io/weight_rows.h"
#include "flyweight/ops/cast.h"
#include "flyweight/ops/convolution.h"
#include "flyweight/ops/fast_product.h"
#include "flyweight/ops/linear.h"

namespace flyweight {

at::Tensor Vector::like(const at::Tensor& input) const {
  return weight_ ? cast_for_use(weight_->recipe(), input.scalar_type(), input.device())
                 : at::Tensor();
}

Linear::Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, Bias bias)
    : weight_(scope.take("weight", {outputs, inputs}, LayerKind::kLinear)) {
  if (bias == Bias::kWith) bias_ = Vector(scope, "bias", outputs, LayerKind::kLinear);
}

at::Tensor Linear::operator()(const LinearInput& input) const {
  const at::Tensor bias = bias_.like(input.values());
  return linear(input, weight_->recipe(), bias);
}

NextFormat Linear::wants(const at::Tensor& like) const {
  if (weight_->cell()->matmul() != Matmul::kFast) return std::nullopt;
  const Recipe outline = weight_->recipe_outline();
  const LinearPath path = choose_path(outline, like.scalar_type(), like.size(0), like.device());
  return path.kind == LinearPath::Kind::kEightBit ? NextFormat(token_format_for(outline.base))
                                                  : std::nullopt;
}

Convolution::Convolution(const Scope& scope, std::int64_t inputs, std::int64_t outputs,
                         std::int64_t size)
    : weight_(scope.take("weight", {outputs, inputs, size, size}, LayerKind::kConvolution)),
      bias_(scope, "bias", outputs, LayerKind::kConvolution),
      outputs_(outputs),
      reach_(size / 2) {}

at::Tensor Convolution::operator()(const at::Tensor& input, bool pads_height) const {
  const at::Tensor bias = bias_.like(input);
  const Recipe weight = weight_->recipe();
  const std::array padding{pads_height ? reach_ : 0, reach_};
  if (convolution_suits_cpu(input, weight.shape, padding))
    return convolution_on_cpu(input, weight, bias, padding);
  return at::conv2d(input, cast_for_use(weight, input.scalar_type(), input.device()), bias, 1,
                    padding);
}

Embedding::Embedding(const Scope& scope, std::int64_t width)
    : entries_(scope.size("weight", 0)),
      type_(scope.type()),
      table_(scope.take("weight", {entries_, width}, LayerKind::kEmbedding)) {}

at::Tensor Embedding::operator()(std::span<const std::int64_t> ids) const {
  for (const std::int64_t id : ids) {
    TORCH_CHECK_VALUE(id >= 0 && id < entries_, "The token ", id, " is not among the ", entries_,
                      " of its text encoder. The tokenizer belongs to another model.");
  }
  const at::Tensor indices = at::tensor(at::IntArrayRef(ids.data(), ids.size()));
  const LazyWeight::Pointer table = table_->stored();
  if (!reads_by_rows()) {
    const at::Tensor rows = embedding(indices, table_->recipe(), type_);
    table->drop();
    return rows;
  }
  std::map<std::int64_t, at::Tensor> known;
  std::vector<at::Tensor> rows;
  for (const std::int64_t id : ids) {
    at::Tensor& row = known[id];
    if (!row.defined()) {
      const LazyWeight::Pointer part = cut_rows(table, id, 1);
      row = part->made_from(part->file()->read()).decode(at::kFloat);
    }
    rows.push_back(row);
  }
  table->file()->require_unchanged();
  return table_->outline().select_rows(indices, Weight(at::cat(rows))).values(type_, at::kCPU);
}

bool Embedding::reads_by_rows() const {
  const LazyWeight::Pointer table = table_->stored();
  const auto is_by_rows = [](const auto& edit) { return is_low_rank(edit->patch) && !edit->width; };
  return table->file() && table->form().has_whole_rows() &&
         std::ranges::all_of(table_->edits(), is_by_rows);
}

std::int64_t Embedding::scratch_bytes() const {
  constexpr std::int64_t kBytesPerValue = 16;  // four copies in f32
  return reads_by_rows() ? 0 : kBytesPerValue * c10::multiply_integers(table_->outline().shape);
}

AffineNorm::AffineNorm(const Scope& scope, std::int64_t width, Norm norm)
    : norm_(norm), weight_(scope, "weight", width) {
  if (norm.centres) bias_ = Vector(scope, "bias", width);
}

NamedActivation::NamedActivation(const Config& config, const std::string& name) {
  if (name == "quick_gelu") fused_ = kQuickGelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") fused_ = kTanhGelu;
  if (name == "silu" || name == "swish") fused_ = kSilu;
  if (name == "gelu") other_ = [](const at::Tensor& x) { return at::gelu(x); };
  if (name == "relu") other_ = [](const at::Tensor& x) { return x.relu(); };
  TORCH_CHECK_VALUE(fused_ || other_ != nullptr, config.path().string(),
                    " asks for the activation '", name, "', which Flyweight does not have.");
}

LinearInput NamedActivation::operator()(const at::Tensor& input, const at::Tensor& gate,
                                        NextFormat next) const {
  if (fused_) return activate(input, *fused_, {.gate = gate}, next);
  return gate.defined() ? other_(input).mul_(gate) : other_(input);
}

void require_finite(const at::Tensor& values, std::string_view what) {
  TORCH_CHECK(
      values.isfinite().all().item<bool>(), what,
      " gave NaN or infinity. A weight or an adapter may be damaged, or a strength too high.");
}

}  // namespace flyweight
