#include "flyweight/adapters/algebra.h"

#include <ATen/ops/einsum.h>

#include <algorithm>
#include <cmath>

#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

std::vector<const Algebra*>& registry() {
  static std::vector<const Algebra*> all;
  return all;
}

}  // namespace

Patch Patch::to(at::Device device) const {
  Patch moved = *this;
  if (device.is_meta()) return moved;  // the model may be loaded later
  for (auto& [role, tensor] : moved.tensors) tensor = tensor.to(device);
  for (Patch& part : moved.parts) part = part.to(device);
  return moved;
}

bool LayerTensors::has_all(std::initializer_list<const char*> roles) const {
  return std::ranges::all_of(roles, [&](const char* role) { return tensors.contains(role); });
}

at::Tensor LayerTensors::take(const std::string& role) {
  auto node = tensors.extract(role);
  return node ? node.mapped() : at::Tensor();
}

double LayerTensors::scale_for_rank(std::int64_t rank) const {
  // Trainers read an alpha tensor of 0 as the rank.
  if (!alpha || rank == 0 || (*alpha == 0 && !alpha_from_config)) return 1;
  const auto divisor = static_cast<double>(rank);
  return scale_factor * *alpha / (alpha_over_root ? std::sqrt(divisor) : divisor);
}

at::Tensor Algebra::product(const Patch& /*patch*/, const at::Tensor& /*input*/) const {
  C10_THROW_ERROR(NotImplementedError, c10::str(name(), " has no product of its own."));
}

const std::vector<const Algebra*>& algebras() { return registry(); }

const Algebra& algebra_named(std::string_view name) {
  const auto found = std::ranges::find(algebras(), name, &Algebra::name);
  TORCH_CHECK_VALUE(found != algebras().end(), "There is no adapter algebra called ", name, ".");
  return **found;
}

void register_algebra(const Algebra* algebra) {
  registry().push_back(algebra);
  // The order in which files are initialised is the linker's choice.
  std::ranges::sort(registry(), {},
                    [](const Algebra* a) { return std::pair(a->reads_last(), a->name()); });
}

at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.reshape({row_count(tensor.sizes()), column_count(tensor.sizes())});
}

bool is_matrix_of(at::IntArrayRef shape, std::int64_t rows, std::int64_t columns) {
  return shape.size() >= 2 && row_count(shape) == rows && column_count(shape) == columns;
}

at::Tensor tucker(const at::Tensor& core, const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK_VALUE(core.dim() >= 2 && core.size(0) == row_count(left.sizes()) &&
                        core.size(1) == row_count(right.sizes()),
                    "the core ", core.sizes(), " does not fit the factors ", left.sizes(), " and ",
                    right.sizes());
  check_product_size({column_count(left.sizes()),
                      std::max(core.size(1), column_count(right.sizes())),
                      c10::multiply_integers(core.sizes().slice(2))});
  return at::einsum("pq...,po,qi->oi...", {core.to(at::kFloat), as_rows(left).to(at::kFloat),
                                           as_rows(right).to(at::kFloat)})
      .contiguous();
}

void check_product_size(at::IntArrayRef shape) {
  constexpr double kMostValues = 1 << 26;
  double values = 1;
  for (const std::int64_t size : shape)
    values *= static_cast<double>(std::max<std::int64_t>(size, 1));
  TORCH_CHECK_VALUE(values <= kMostValues, "the factors multiply to the impossible shape ", shape);
}

void check_factors(const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK_VALUE(
      left.dim() >= 2 && right.dim() >= 2 && column_count(left.sizes()) == row_count(right.sizes()),
      "the factors ", left.sizes(), " and ", right.sizes(), " differ in rank");
}

}  // namespace flyweight
