#include "flyweight/adapters/recipe.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/adapters/live_weight.h"

namespace flyweight {
namespace {

at::Tensor values_of(const LiveWeight& sibling, const at::Tensor& like) {
  return sibling.recipe_over(sibling.cell()->weight()->values())
      .values(like.scalar_type(), like.device());
}

/// The rows that the trainer saw, stacked. Those that the algebra never looks at are zeros.
at::Tensor join_pieces(const Edit& edit, const at::Tensor& own) {
  std::vector<at::Tensor> runs;
  for (const Edit::Piece& piece : edit.pieces) {
    if (piece.own || piece.sibling) {
      const at::Tensor whole = piece.own ? own : values_of(*piece.sibling, own);
      runs.push_back(whole.narrow(0, piece.first_row, piece.rows));
    } else {
      std::vector<std::int64_t> shape = own.sizes().vec();
      shape.front() = piece.rows;
      runs.push_back(own.new_zeros(shape));
    }
  }
  return at::cat(runs);
}

/// `own` is as wide as the trainer saw it.
void apply_edit(const Edit& edit, double strength, const at::Tensor& own) {
  at::Tensor seen = edit.pieces.empty() ? own : join_pieces(edit, own);
  if (edit.transposed) seen = seen.t();
  at::Tensor result = edit.patch.algebra->apply(edit.patch, seen.contiguous(), strength);
  if (edit.transposed) result = result.t();
  if (edit.pieces.empty() && !result.is_same(own)) own.copy_(result);
  std::int64_t row = 0;
  for (const Edit::Piece& piece : edit.pieces) {
    if (piece.own)
      own.narrow(0, piece.first_row, piece.rows).copy_(result.narrow(0, row, piece.rows));
    row += piece.rows;
  }
}

}  // namespace

void Strength::set(double value) {
  TORCH_CHECK_VALUE(std::abs(value) <= FLT_MAX, "A strength must be a finite number, not ", value,
                    ".");
  value_.store(static_cast<float>(value), std::memory_order_relaxed);
}

Matmul parse_matmul(std::string_view text) {
  if (text == "precise") return Matmul::kPrecise;
  TORCH_CHECK_VALUE(text == "fast", "Unknown matmul '", text, "'. Use precise or fast.");
  return Matmul::kFast;
}

bool Recipe::is_sum_of_products(std::int64_t tokens) const {
  return base.shape() == shape && std::ranges::all_of(steps, [&](const Step& step) {
           return step.edit->patch.algebra->has_product(step.edit->patch, tokens) &&
                  !step.edit->transposed && !step.edit->width;
         });
}

bool Recipe::is_row_local() const {
  return is_sum_of_products(kManyTokens) &&
         std::ranges::all_of(steps, [](const Step& step) { return is_low_rank(step.edit->patch); });
}

Recipe Recipe::select_rows(const at::Tensor& indices, Weight rows) const {
  Recipe part{std::move(rows)};
  for (const auto& [edit, strength] : steps) {
    Edit cut = *edit;
    at::Tensor& up = cut.patch.tensors["up"];
    up = up.index_select(0, indices.to(up.device()));
    part.steps.push_back({std::make_shared<const Edit>(std::move(cut)), strength});
  }
  return part;
}

at::Tensor Recipe::base_values(at::Device device) const {
  at::Tensor values =
      base.to(device).decode(base.format() == Format::kF64 ? at::kDouble : at::kFloat);
  if (values.sizes() == shape) return values;
  at::Tensor wide = values.new_zeros(shape);
  wide.narrow(1, 0, values.size(1)).copy_(values);
  return wide;
}

at::Tensor Recipe::apply_steps(at::Tensor values) const {
  // The caller's autocast must not lower the precision of the sum.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for (const auto& [edit, strength] : steps) {
    const bool whole = !edit->width && base.shape() == shape;
    apply_edit(*edit, strength,
               whole ? values : values.narrow(1, 0, edit->width.value_or(base.shape()[1])));
  }
  return values;
}

at::Tensor Recipe::values(at::ScalarType type, at::Device device) const {
  return is_bare() ? base.to(device).decode(type) : apply_steps(base_values(device)).to(type);
}

}  // namespace flyweight
