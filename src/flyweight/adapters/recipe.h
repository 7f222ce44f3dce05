#pragma once

#include <atomic>
#include <memory>

#include "flyweight/adapters/algebra.h"
#include "flyweight/quant/weight.h"

namespace flyweight {

class LiveWeight;

/// One adapter's strength. All its edits share it, so changing it is one store, and it identifies
/// the adapter.
class Strength {
 public:
  explicit Strength(double value) { set(value); }
  [[nodiscard]] double get() const { return value_.load(std::memory_order_relaxed); }
  void set(double value);

 private:
  std::atomic<float> value_;
};

using SharedStrength = std::shared_ptr<Strength>;

/// A patch as one tensor of a model sees it. Immutable.
struct Edit {
  /// A run of rows of the tensor that the trainer saw.
  struct Piece {
    bool own = true;  ///< whether these are rows of the edited tensor
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
    std::string parameter;
    /// For another tensor's rows, where the algebra needs their values: it, before this edit.
    std::shared_ptr<LiveWeight> sibling;
  };

  Patch patch;
  SharedStrength strength;
  double own_strength = 1;
  std::vector<Piece> pieces;  ///< empty if the trainer saw just this tensor
  bool transposed = false;
  std::optional<std::int64_t> width;  ///< see BoundPatch
};

using Edits = std::vector<std::shared_ptr<const Edit>>;

/// Whether a linear layer may round its input to 8 bits, where that is faster.
enum class Matmul : std::uint8_t { kPrecise, kFast };

Matmul parse_matmul(std::string_view text);

/// A weight and what acts on it at one moment. Immutable.
struct Recipe {
  struct Step {
    std::shared_ptr<const Edit> edit;
    double strength;  ///< never zero
  };

  Weight base;
  std::vector<Step> steps = {};
  std::vector<std::int64_t> shape =
      base.shape().vec();  ///< wider than the base's if an edit widens it
  Matmul matmul = Matmul::kPrecise;

  /// Whether the base is all there is.
  [[nodiscard]] bool is_bare() const { return steps.empty() && base.shape() == shape; }

  /// Whether every step adds a product that needs no full delta.
  [[nodiscard]] bool is_sum_of_products(std::int64_t tokens) const;

  /// Whether rows can be computed without the others.
  [[nodiscard]] bool is_row_local() const;

  /// Needs `is_row_local`. `indices` is 1-D, and `rows` are those rows of the base.
  [[nodiscard]] Recipe select_rows(const at::Tensor& indices, Weight rows) const;

  /// The base in f32 (f64 if it is stored so), padded to `shape`, in new memory.
  [[nodiscard]] at::Tensor base_values(at::Device device) const;

  /// Applies the steps to the result of `base_values`, overwriting it.
  [[nodiscard]] at::Tensor apply_steps(at::Tensor values) const;

  /// The effective weight, in new memory. Steps are summed in f32 and rounded once.
  [[nodiscard]] at::Tensor values(at::ScalarType type, at::Device device) const;
};

}  // namespace flyweight
