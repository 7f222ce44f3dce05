#include "flyweight/adapters/live_weight.h"

#include <algorithm>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

double strength_of(const Edit& edit) { return edit.own_strength * edit.strength->get(); }

/// Restates a LoRA in the rows and layout of the one tensor, where products can fuse it.
void rebase_low_rank(Edit& edit, std::int64_t rows) {
  at::Tensor down = edit.patch["down"];
  at::Tensor up = edit.patch["up"];
  if (std::exchange(edit.transposed, false)) std::tie(down, up) = std::pair(up.t(), down.t());
  if (!edit.pieces.empty()) {
    const at::Tensor own_up = up.new_zeros({rows, up.size(1)});
    std::int64_t row = 0;
    for (const Edit::Piece& piece : std::exchange(edit.pieces, {})) {
      if (piece.own)
        own_up.narrow(0, piece.first_row, piece.rows).copy_(up.narrow(0, row, piece.rows));
      row += piece.rows;
    }
    up = own_up;
  }
  edit.patch = low_rank_patch(down, up, edit.patch.scale);
}

Edit make_edit(const BoundPatch& bound, const SharedStrength& strength,
               const std::string& parameter, const LiveWeights& weights) {
  const LazyWeight::Pointer base = weights.at(parameter)->cell()->weight();
  const std::int64_t rows = row_count(base->form().shape());
  Edit edit{bound.patch, strength, bound.strength, {}, bound.transposed, bound.width};
  if (bound.pieces.size() > 1 || bound.pieces.front().rows != rows) {
    for (const ParameterRows& piece : bound.pieces) {
      edit.pieces.push_back(
          {piece.parameter == parameter, piece.first_row, piece.rows, piece.parameter, nullptr});
      if (edit.pieces.back().own || !bound.patch.algebra->mixes_rows(bound.patch)) continue;
      const LiveWeight& other = *weights.at(piece.parameter);
      edit.pieces.back().sibling = std::make_shared<LiveWeight>(other.cell(), other.edits());
    }
  }
  if (is_low_rank(edit.patch)) rebase_low_rank(edit, rows);
  edit.patch = edit.patch.to(base->device());
  return edit;
}

}  // namespace

LazyWeight::Pointer WeightCell::weight() const {
  const std::scoped_lock lock(mutex_);
  return weight_;
}

std::optional<Quantization> WeightCell::requested() const {
  const std::scoped_lock lock(mutex_);
  return requested_;
}

void WeightCell::store(LazyWeight::Pointer weight, std::optional<Quantization> requested) {
  const std::scoped_lock lock(mutex_);
  std::swap(weight_, weight);  // the old one is freed outside the lock
  requested_ = requested;
}

Edits LiveWeight::edits() const {
  const std::scoped_lock lock(mutex_);
  return edits_;
}

LazyWeight::Pointer LiveWeight::stored() const {
  LazyWeight::Pointer weight = merged();
  return weight ? weight : cell_->weight();
}

Recipe LiveWeight::recipe(bool backward) const {
  const LazyWeight::Pointer weight = merged();
  if (!weight) return recipe_over(cell_->weight()->for_use(backward));
  return {.base = weight->for_use(backward), .matmul = cell_->matmul()};
}

Recipe LiveWeight::recipe_outline() const {
  const LazyWeight::Pointer weight = merged();
  return weight ? Recipe{.base = weight->form(), .matmul = cell_->matmul()} : outline();
}

Recipe LiveWeight::recipe_over(Weight base) const {
  Recipe recipe{.base = std::move(base), .matmul = cell_->matmul()};
  for (std::shared_ptr<const Edit>& edit : edits()) {
    if (edit->width) recipe.shape[1] = std::max(recipe.shape[1], *edit->width);
    if (const double strength = strength_of(*edit); strength != 0)
      recipe.steps.push_back({std::move(edit), strength});
  }
  return recipe;
}

void LiveWeight::list_ingredients(Ingredients& ingredients) const {
  ingredients.emplace_back(cell_->weight(), 1);
  for (const auto& edit : edits()) {
    const double strength = strength_of(*edit);
    if (strength == 0 && !edit->width) continue;
    ingredients.emplace_back(edit, strength);
    for (const Edit::Piece& piece : edit->pieces) {
      if (piece.sibling) piece.sibling->list_ingredients(ingredients);
    }
  }
}

LazyWeight::Pointer LiveWeight::merged() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Merged> merged = merged_;
  lock.unlock();
  if (!merged) return nullptr;
  Ingredients now;
  list_ingredients(now);
  return now == merged->ingredients ? merged->weight : nullptr;
}

void LiveWeight::set_merged(LazyWeight::Pointer merged) {
  std::shared_ptr<const Merged> replacement;
  if (merged) {
    Ingredients ingredients;
    list_ingredients(ingredients);
    replacement = std::make_shared<const Merged>(Merged{std::move(merged), std::move(ingredients)});
  }
  const std::scoped_lock lock(mutex_);
  merged_.swap(replacement);
}

void LiveWeight::add_edit(Edit edit) {
  const std::scoped_lock lock(mutex_);
  edits_.push_back(std::make_shared<const Edit>(std::move(edit)));
}

void LiveWeight::remove_edits(const SharedStrength& strength) {
  Edits kept = edits();
  std::erase_if(kept, [&](const auto& edit) { return edit->strength == strength; });
  for (const auto& edit : kept) {
    for (const Edit::Piece& piece : edit->pieces) {
      if (piece.sibling) piece.sibling->remove_edits(strength);
    }
  }
  const std::scoped_lock lock(mutex_);
  edits_.swap(kept);
}

void LiveWeight::update_siblings(const LiveWeights& weights) const {
  for (const auto& edit : edits()) {
    for (const Edit::Piece& piece : edit->pieces) {
      const auto current = weights.find(piece.parameter);
      if (!piece.sibling || current == weights.end()) continue;
      piece.sibling->cell()->store(current->second->cell()->weight(),
                                   current->second->cell()->requested());
      piece.sibling->update_siblings(weights);
    }
  }
}

void LiveWeight::move_edits(at::Device device) {
  const LazyWeight::Pointer result = merged();
  Edits moved = edits();
  for (auto& edit : moved) {
    Edit copy = *edit;
    copy.patch = copy.patch.to(device);
    edit = std::make_shared<const Edit>(std::move(copy));
  }
  {
    const std::scoped_lock lock(mutex_);
    edits_.swap(moved);
  }
  set_merged(result);
}

std::shared_ptr<LiveWeight> LiveWeight::to(at::Device device) const {
  const LazyWeight::Pointer base = cell_->weight();
  // Other weights' edits may read this cell.
  const bool keeps_cell = !edits().empty() && base->device() == device;
  auto moved =
      std::make_shared<LiveWeight>(keeps_cell ? cell_ : cell_->holding(base->to(device)), edits());
  moved->move_edits(device);
  if (const LazyWeight::Pointer weight = merged()) moved->set_merged(weight->to(device));
  return moved;
}

std::shared_ptr<LiveWeight> LiveWeight::snapshot() const {
  std::shared_ptr<LiveWeight> copy = make_live(cell_->weight());
  for (const auto& edit : edits()) {
    Edit fixed = *edit;
    fixed.strength = std::make_shared<Strength>(edit->strength->get());
    for (Edit::Piece& piece : fixed.pieces) {
      if (piece.sibling) piece.sibling = piece.sibling->snapshot();
    }
    copy->add_edit(std::move(fixed));
  }
  copy->set_merged(merged());
  return copy;
}

std::shared_ptr<LiveWeight> make_live(LazyWeight::Pointer weight) {
  return std::make_shared<LiveWeight>(std::make_shared<WeightCell>(std::move(weight)));
}

void attach(std::span<const BoundPatch> patches, const SharedStrength& strength,
            const LiveWeights& weights) {
  for (const BoundPatch& bound : patches) {
    // Every edit is made before any is added, so that each sees its siblings without this patch.
    std::map<std::string, Edit> edits;
    for (const ParameterRows& piece : bound.pieces) {
      if (edits.contains(piece.parameter)) continue;
      edits.emplace(piece.parameter, make_edit(bound, strength, piece.parameter, weights));
    }
    for (auto& [parameter, edit] : edits) weights.at(parameter)->add_edit(std::move(edit));
  }
}

}  // namespace flyweight
