// An algebra is one way in which an adapter's tensors change a weight. Each is one file in
// algebras/, and serves live use, merging and the command line alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flyweight/quant/shape.h"

namespace flyweight {

class Algebra;

/// Stands for any number of tokens, however large.
constexpr std::int64_t kManyTokens = INT64_MAX;

/// What one algebra does to one tensor. Shapes are the trainer's: [out, in, kernel...].
struct Patch {
  const Algebra* algebra = nullptr;
  std::map<std::string, at::Tensor> tensors = {};  ///< by role
  double scale = 1;                                ///< alpha over rank
  std::vector<Patch> parts = {};                   ///< the patches that this one wraps

  [[nodiscard]] bool has(const std::string& role) const { return tensors.contains(role); }
  [[nodiscard]] const at::Tensor& operator[](const std::string& role) const {
    return tensors.at(role);
  }
  /// A tensor in the type and on the device of `like`.
  [[nodiscard]] at::Tensor as(const std::string& role, const at::Tensor& like) const {
    return tensors.at(role).to(like.device(), like.scalar_type());
  }
  [[nodiscard]] Patch to(at::Device device) const;
};

/// The tensors that a file holds for one layer, and the patches that algebras make of them.
struct LayerTensors {
  std::map<std::string, at::Tensor> tensors;  ///< by role; algebras remove what they use
  std::optional<double> alpha;
  bool alpha_from_config = false;
  bool alpha_over_root = false;  ///< rsLoRA: the scale is alpha over the root of the rank
  double scale_factor = 1;
  std::int64_t configured_rank = 0;     ///< PEFT's `r`
  bool configured_feedforward = false;  ///< among PEFT's `feedforward_modules`
  bool transposed = false;              ///< the trainer saw the weight transposed

  std::vector<Patch> weight_patches;
  std::vector<Patch> bias_patches;

  [[nodiscard]] bool has_all(std::initializer_list<const char*> roles) const;
  at::Tensor take(const std::string& role);
  [[nodiscard]] double scale_for_rank(std::int64_t rank) const;
};

class Algebra {
 public:
  struct Spelling {
    std::string_view suffix;
    std::string_view role;
  };

  virtual ~Algebra() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual std::vector<Spelling> spellings() const = 0;

  /// Whether it reads after the others, to wrap their patches or to take what they left.
  [[nodiscard]] virtual bool reads_last() const { return false; }

  /// Turns the tensors that are its own into patches. Leaves an incomplete set where it is, and
  /// throws if the tensors contradict each other.
  virtual void read(LayerTensors& layer) const = 0;

  [[nodiscard]] virtual bool fits(const Patch& patch, at::IntArrayRef shape) const = 0;

  /// The patched weight. `weight` is f32 or f64, contiguous, and may be overwritten.
  [[nodiscard]] virtual at::Tensor apply(const Patch& patch, at::Tensor weight,
                                         double strength) const = 0;

  /// Whether `apply` adds `strength` times a delta that does not depend on the weight.
  [[nodiscard]] virtual bool additive() const { return false; }

  /// Whether a row of the result depends on other rows of the weight.
  [[nodiscard]] virtual bool mixes_rows(const Patch& /*patch*/) const { return false; }

  /// Whether its tensors are laid out as the weight is stored, even if that is transposed.
  [[nodiscard]] virtual bool follows_storage() const { return false; }

  /// Whether a patch makes no difference to a bias that is absent.
  [[nodiscard]] virtual bool keeps_zero() const { return false; }

  /// 0 if it has none.
  [[nodiscard]] virtual std::int64_t rank(const Patch& /*patch*/) const { return 0; }

  /// The axis along which `apply` multiplies by a vector, if that is all it does.
  [[nodiscard]] virtual std::optional<std::int64_t> gain_axis(const Patch& /*patch*/) const {
    return std::nullopt;
  }

  /// Whether it has a `product` that is worth using for so many tokens, or is a LoRA, whose factors
  /// linear layers use themselves.
  [[nodiscard]] virtual bool has_product(const Patch& /*patch*/, std::int64_t /*tokens*/) const {
    return false;
  }

  /// `input` [tokens, in] times the transposed delta, without forming the delta.
  [[nodiscard]] virtual at::Tensor product(const Patch& patch, const at::Tensor& input) const;
};

/// In the order in which they read.
const std::vector<const Algebra*>& algebras();

const Algebra& algebra_named(std::string_view name);

void register_algebra(const Algebra* algebra);

/// Define one of these in an algebra's file, and the library knows the algebra.
template <class Type>
struct RegisteredAlgebra : Type {
  RegisteredAlgebra() { register_algebra(this); }
};

/// A tensor as [first dimension, the rest].
at::Tensor as_rows(const at::Tensor& tensor);

/// Whether a weight of this shape, as [first dimension, the rest], is `rows` by `columns`.
bool is_matrix_of(at::IntArrayRef shape, std::int64_t rows, std::int64_t columns);

/// Tucker's product: result[o, i, k...] = Σ core[p, q, k...] left[p, o] right[q, i], in f32.
at::Tensor tucker(const at::Tensor& core, const at::Tensor& left, const at::Tensor& right);

/// Small factors can have a huge product. Throws if one is too large to compute while reading.
void check_product_size(at::IntArrayRef shape);

/// Throws unless `left` [a, r] and `right` [r, b], as rows, can be multiplied.
void check_factors(const at::Tensor& left, const at::Tensor& right);

}  // namespace flyweight
