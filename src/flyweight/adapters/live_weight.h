#pragma once

#include <memory>
#include <mutex>

#include "flyweight/adapters/binding.h"
#include "flyweight/adapters/recipe.h"
#include "flyweight/io/lazy_weight.h"

namespace flyweight {

using LiveWeights = std::map<std::string, std::shared_ptr<LiveWeight>>;

/// The place where a base weight is kept. Everything that reads it sees a new one.
class WeightCell {
 public:
  explicit WeightCell(LazyWeight::Pointer weight,
                      std::optional<Quantization> requested = std::nullopt,
                      Matmul matmul = Matmul::kPrecise)
      : weight_(std::move(weight)), requested_(requested), matmul_(matmul) {}

  [[nodiscard]] LazyWeight::Pointer weight() const;

  /// What the user asked it to be stored as. Weights loaded later follow suit.
  [[nodiscard]] std::optional<Quantization> requested() const;

  void store(LazyWeight::Pointer weight, std::optional<Quantization> requested);

  [[nodiscard]] Matmul matmul() const { return matmul_; }
  void set_matmul(Matmul matmul) { matmul_ = matmul; }

  /// A cell with the same settings.
  [[nodiscard]] std::shared_ptr<WeightCell> holding(LazyWeight::Pointer weight) const {
    return std::make_shared<WeightCell>(std::move(weight), requested(), matmul());
  }

 private:
  mutable std::mutex mutex_;
  LazyWeight::Pointer weight_;
  std::optional<Quantization> requested_;
  std::atomic<Matmul> matmul_;
};

/// One tensor of a running model: a base weight, the edits of the adapters on it, and perhaps their
/// merged result. Products take a `recipe`, so they never see a change half made.
class LiveWeight {
 public:
  explicit LiveWeight(std::shared_ptr<WeightCell> cell, Edits edits = {})
      : cell_(std::move(cell)), edits_(std::move(edits)) {}

  [[nodiscard]] const std::shared_ptr<WeightCell>& cell() const { return cell_; }
  [[nodiscard]] Edits edits() const;

  /// The merged weight if there is one, else the base.
  [[nodiscard]] LazyWeight::Pointer stored() const;

  /// What a layer uses: the merged weight, or the base and the edits. If the weight is streamed,
  /// this holds its staging buffer.
  [[nodiscard]] Recipe recipe(bool backward = false) const;

  /// An outline of `recipe`.
  [[nodiscard]] Recipe recipe_outline() const;

  /// The edits over `base`, which is some form of the base weight.
  [[nodiscard]] Recipe recipe_over(Weight base) const;
  [[nodiscard]] Recipe outline() const { return recipe_over(cell_->weight()->form()); }

  /// Null if there is none, or if the base, an edit or a strength has changed since.
  [[nodiscard]] LazyWeight::Pointer merged() const;
  void set_merged(LazyWeight::Pointer merged);

  void add_edit(Edit edit);
  /// Takes off the edits of the adapter with this strength.
  void remove_edits(const SharedStrength& strength);
  /// Puts the edits' tensors on `device`.
  void move_edits(at::Device device);

  /// Gives the other tensors that its edits read the bases that `weights` now has for them.
  void update_siblings(const LiveWeights& weights) const;

  /// A copy on `device`, in a cell of its own unless it has edits and stays where it is.
  [[nodiscard]] std::shared_ptr<LiveWeight> to(at::Device device) const;

  /// A copy that no later change reaches.
  [[nodiscard]] std::shared_ptr<LiveWeight> snapshot() const;

 private:
  /// Every base, edit and strength that the values depend on.
  using Ingredients = std::vector<std::pair<std::shared_ptr<const void>, double>>;
  void list_ingredients(Ingredients& ingredients) const;

  struct Merged {
    LazyWeight::Pointer weight;
    Ingredients ingredients;
  };

  const std::shared_ptr<WeightCell> cell_;
  mutable std::mutex mutex_;
  Edits edits_;
  std::shared_ptr<const Merged> merged_;
};

std::shared_ptr<LiveWeight> make_live(LazyWeight::Pointer weight);

/// Adds each patch to the weights that it names.
void attach(std::span<const BoundPatch> patches, const SharedStrength& strength,
            const LiveWeights& weights);

}  // namespace flyweight
