// Writing weights in ComfyUI's layout: codes, scale and marker.
#pragma once

#include "flyweight/io/lazy_weight.h"
#include "flyweight/io/safetensors.h"

namespace flyweight {

/// Whether the layout has a place for it. It has none for a scale on a wide format, or for a scale
/// or marker on anything but a `weight`.
bool is_storable(const std::string& name, const Weight& form);

/// The tensors that hold a storable weight.
std::vector<TensorDeclaration> declare_weight(const std::string& name, const Weight& form);

/// Writes what `declare_weight` declared besides the codes.
void write_companions(SafetensorsWriter& writer, const std::string& name, const Weight& form,
                      const at::Tensor& scales);

/// Writes `weights` as they are stored, or in f32 if they cannot be, and `tensors` as they are.
void save_weights(const std::filesystem::path& path,
                  const std::map<std::string, LazyWeight::Pointer>& weights,
                  const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata);

}  // namespace flyweight
