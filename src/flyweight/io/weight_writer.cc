#include "flyweight/io/weight_writer.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "flyweight/io/markers.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

bool needs_marker(const Weight& form) {
  return form.scaling() != Scaling::kNone || traits(form.format()).has_blocks();
}

std::string marker_name(const std::string& name) {
  return split_last(name).first + std::string(kMarkerLeaf);
}

std::vector<std::int64_t> scale_shape(const Weight& form) {
  std::vector<std::int64_t> shape = form.scales().sizes().vec();
  if (form.scaling() == Scaling::kRow || form.layout().tile_rows == 1) shape.push_back(1);
  return shape;
}

}  // namespace

bool is_storable(const std::string& name, const Weight& form) {
  return !needs_marker(form) ||
         (traits(form.format()).quantized() && split_last(name).second == "weight");
}

std::vector<TensorDeclaration> declare_weight(const std::string& name, const Weight& form) {
  std::vector<TensorDeclaration> tensors{
      {name, form.codes().scalar_type(), form.codes().sizes().vec()}};
  if (form.scales().defined()) tensors.push_back({name + "_scale", at::kFloat, scale_shape(form)});
  if (needs_marker(form)) {
    tensors.push_back({marker_name(name), at::kByte, {std::ssize(marker_text(form))}});
  }
  return tensors;
}

void write_companions(SafetensorsWriter& writer, const std::string& name, const Weight& form,
                      const at::Tensor& scales) {
  if (scales.defined()) writer.write(name + "_scale", scales);
  if (!needs_marker(form)) return;
  std::string marker = marker_text(form);
  writer.write(marker_name(name), at::from_blob(marker.data(), {std::ssize(marker)}, at::kByte));
}

void save_weights(const std::filesystem::path& path,
                  const std::map<std::string, LazyWeight::Pointer>& weights,
                  const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata) {
  const auto storable = [](const std::string& name, const Weight& weight) {
    return is_storable(name, weight) ? weight : Weight(weight.decode(at::kFloat));
  };
  std::vector<TensorDeclaration> declarations;
  for (const auto& [name, lazy] : weights) {
    std::ranges::move(declare_weight(name, storable(name, lazy->form())),
                      std::back_inserter(declarations));
  }
  for (const auto& [name, tensor] : tensors) {
    declarations.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  SafetensorsWriter writer(path, std::move(declarations), metadata);
  for (const auto& [name, lazy] : weights) {
    const Weight weight = storable(name, lazy->values());
    writer.write(name, weight.codes());
    release_pages(weight.codes());
    write_companions(writer, name, weight, weight.scales());
  }
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.commit();
}

}  // namespace flyweight
