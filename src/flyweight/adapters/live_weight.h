#pragma once

#include <memory>
#include <mutex>

#include "flyweight/adapters/binding.h"
#include "flyweight/adapters/recipe.h"
#include "flyweight/quant/quantize.h"

namespace flyweight {

using LiveWeights = std::map<std::string, std::shared_ptr<LiveWeight>>;

/// The place where a base weight is kept. Everything that reads it sees a new one.
class WeightCell {
 public:
  explicit WeightCell(Weight weight, std::optional<Quantization> requested = std::nullopt)
      : weight_(std::move(weight)), requested_(requested) {}

  [[nodiscard]] Weight weight() const;

  /// What the user asked it to be stored as. Weights loaded later follow suit.
  [[nodiscard]] std::optional<Quantization> requested() const;

  void store(Weight weight, std::optional<Quantization> requested);

 private:
  mutable std::mutex mutex_;
  Weight weight_;
  std::optional<Quantization> requested_;
};

/// One tensor of a running model: a base weight, the edits of the adapters on it, and perhaps their
/// merged result. Products take a `recipe`, so they never see a change half made.
class LiveWeight {
 public:
  explicit LiveWeight(std::shared_ptr<WeightCell> cell, Edits edits = {})
      : cell_(std::move(cell)), edits_(std::move(edits)) {}

  [[nodiscard]] const std::shared_ptr<WeightCell>& cell() const { return cell_; }
  [[nodiscard]] Edits edits() const;

  /// What products use: the merged weight if there is one, else the base and the edits.
  [[nodiscard]] Recipe recipe() const;
  [[nodiscard]] Recipe unmerged_recipe() const;

  /// The merged weight, unless the base, an edit or a strength has changed since.
  [[nodiscard]] std::optional<Weight> merged() const;
  void set_merged(std::optional<Weight> merged);

  void add_edit(Edit edit);
  /// Takes off the edits of the adapter with this strength.
  void remove_edits(const at::Tensor& strength);

  /// Gives the other tensors that its edits read the bases that `weights` now has for them.
  void update_siblings(const LiveWeights& weights) const;

  /// A copy on `device`, in a cell of its own unless it has edits and stays where it is.
  [[nodiscard]] std::shared_ptr<LiveWeight> to(at::Device device) const;

 private:
  struct Merged {
    Weight weight;
    std::vector<Recipe> sources;
  };

  const std::shared_ptr<WeightCell> cell_;
  mutable std::mutex mutex_;
  Edits edits_;
  std::shared_ptr<const Merged> merged_;
};

/// Adds each patch to the weights that it names.
void attach(std::span<const BoundPatch> patches, const at::Tensor& strength,
            const LiveWeights& weights);

}  // namespace flyweight
