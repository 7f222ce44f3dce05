#include "flyweight/ops/cast.h"

namespace flyweight {

void require_values(const Recipe& weight, at::Device device) {
  TORCH_CHECK(!weight.base.device().is_meta() || device.is_meta(),
              "This weight has no values yet. Load the model before running it.");
}

at::Tensor cast_for_use(const Recipe& weight, at::ScalarType type, at::Device device) {
  require_values(weight, device);
  if (weight.is_bare() && weight.base.is_plain(type)) return weight.base.codes().to(device);
  return weight.values(type, device);
}

at::Tensor embedding(const at::Tensor& indices, const Recipe& table, at::ScalarType type) {
  require_values(table, indices.device());
  TORCH_CHECK(table.shape.size() == 2, "An embedding table has two dimensions, not the shape ",
              at::IntArrayRef(table.shape), ".");
  const Recipe rows =
      table.is_row_local() ? table : Recipe{Weight(table.values(at::kFloat, table.base.device()))};
  at::DimVector shape(indices.sizes());
  shape.push_back(table.shape[1]);
  const at::Tensor flat = indices.flatten();
  return rows.select_rows(flat, rows.base.select_rows(flat))
      .values(type, indices.device())
      .view(shape);
}

}  // namespace flyweight
