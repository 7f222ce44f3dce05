#include "flyweight/adapters/live_weight.h"

#include <algorithm>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

bool same_recipe(const Recipe& a, const Recipe& b) {
  return a.base.codes().is_same(b.base.codes()) && a.shape == b.shape &&
         std::ranges::equal(a.steps, b.steps, [](const Recipe::Step& x, const Recipe::Step& y) {
           return x.edit == y.edit && x.strength == y.strength;
         });
}

/// A recipe, and those of the other tensors that its edits read.
std::vector<Recipe> with_siblings(const Recipe& recipe) {
  std::vector<Recipe> recipes{recipe};
  for (const Recipe::Step& step : recipe.steps) {
    for (const Edit::Piece& piece : step.edit->pieces) {
      if (!piece.sibling) continue;
      std::ranges::move(with_siblings(piece.sibling->unmerged_recipe()),
                        std::back_inserter(recipes));
    }
  }
  return recipes;
}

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

Edit make_edit(const BoundPatch& bound, const at::Tensor& strength, const std::string& parameter,
               const LiveWeights& weights) {
  const Weight base = weights.at(parameter)->cell()->weight();
  const std::int64_t rows = row_count(base.shape());
  Edit edit{bound.patch, strength, bound.strength, {}, bound.transposed, bound.width};
  if (bound.pieces.size() > 1 || bound.pieces.front().rows != rows) {
    for (const ParameterRows& piece : bound.pieces) {
      edit.pieces.push_back(
          {piece.parameter == parameter, piece.first_row, piece.rows, piece.parameter, nullptr});
      if (edit.pieces.back().own || bound.patch.algebra->additive()) continue;
      const LiveWeight& other = *weights.at(piece.parameter);
      edit.pieces.back().sibling = std::make_shared<LiveWeight>(other.cell(), other.edits());
    }
  }
  if (is_low_rank(edit.patch)) rebase_low_rank(edit, rows);
  edit.patch = edit.patch.to(base.device());
  return edit;
}

}  // namespace

Weight WeightCell::weight() const {
  const std::scoped_lock lock(mutex_);
  return weight_;
}

std::optional<Quantization> WeightCell::requested() const {
  const std::scoped_lock lock(mutex_);
  return requested_;
}

void WeightCell::store(Weight weight, std::optional<Quantization> requested) {
  const std::scoped_lock lock(mutex_);
  std::swap(weight_, weight);  // the old one is freed outside the lock
  requested_ = requested;
}

Edits LiveWeight::edits() const {
  const std::scoped_lock lock(mutex_);
  return edits_;
}

Recipe LiveWeight::unmerged_recipe() const {
  Recipe recipe{cell_->weight()};
  for (std::shared_ptr<const Edit>& edit : edits()) {
    if (edit->width) recipe.shape[1] = std::max(recipe.shape[1], *edit->width);
    const double strength = edit->own_strength * read_strength(edit->strength);
    if (strength != 0) recipe.steps.push_back({std::move(edit), strength});
  }
  return recipe;
}

Recipe LiveWeight::recipe() const {
  if (std::optional<Weight> weight = merged()) return {std::move(*weight)};
  return unmerged_recipe();
}

std::optional<Weight> LiveWeight::merged() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Merged> merged = merged_;
  lock.unlock();
  if (!merged ||
      !std::ranges::equal(merged->sources, with_siblings(unmerged_recipe()), same_recipe))
    return std::nullopt;
  return merged->weight;
}

void LiveWeight::set_merged(std::optional<Weight> merged) {
  std::shared_ptr<const Merged> replacement;
  if (merged)
    replacement = std::make_shared<const Merged>(Merged{*merged, with_siblings(unmerged_recipe())});
  const std::scoped_lock lock(mutex_);
  merged_.swap(replacement);
}

void LiveWeight::add_edit(Edit edit) {
  const std::scoped_lock lock(mutex_);
  edits_.push_back(std::make_shared<const Edit>(std::move(edit)));
}

void LiveWeight::remove_edits(const at::Tensor& strength) {
  Edits kept = edits();
  std::erase_if(kept, [&](const auto& edit) { return edit->strength.is_same(strength); });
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

std::shared_ptr<LiveWeight> LiveWeight::to(at::Device device) const {
  // Other weights' edits may read this cell.
  const bool keeps_cell = !edits().empty() && cell_->weight().device() == device;
  auto moved = std::make_shared<LiveWeight>(
      keeps_cell ? cell_
                 : std::make_shared<WeightCell>(cell_->weight().to(device), cell_->requested()));
  for (const auto& edit : edits()) {
    Edit copy = *edit;
    copy.patch = copy.patch.to(device);
    moved->add_edit(std::move(copy));
  }
  if (const std::optional<Weight> weight = merged()) moved->set_merged(weight->to(device));
  return moved;
}

void attach(std::span<const BoundPatch> patches, const at::Tensor& strength,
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
