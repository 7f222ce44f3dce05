#include "flyweight/io/naming/components.h"

#include <algorithm>

namespace flyweight {

namespace {

const std::vector<Component>& known_components() {
  static const std::vector<Component> known{
      {"transformer", "model.diffusion_model."},
      {"transformer", "diffusion_model."},
      {"text_encoder", "text_encoders.clip_l.transformer."},
      {"text_encoder", "text_encoders.umt5xxl.transformer."},
      {"text_encoder", "cond_stage_model.transformer."},
      {"text_encoder", "conditioner.embedders.0.transformer."},
      {"text_encoder_2", "text_encoders.clip_g.transformer."},
      {"text_encoder_2", "conditioner.embedders.1.model."},
      {"text_encoder_2", "conditioner.embedders.0.model."},  // SDXL's refiner has no first one
      {"text_encoder_3", "text_encoders.t5xxl.transformer."},
      {"vae", "vae."},
      {"vae", "first_stage_model."},
  };
  return known;
}

}  // namespace

const std::vector<std::string_view>& known_prefixes() {
  static const std::vector<std::string_view> prefixes = [] {
    std::vector<std::string_view> all{"model.", "transformer.", "unet.", "text_model."};
    for (const Component& component : known_components()) all.emplace_back(component.prefix);
    return all;
  }();
  return prefixes;
}

std::vector<Component> components_of_file(std::span<const ParameterInfo> parameters) {
  std::vector<Component> found;
  for (const Component& component : known_components()) {
    const auto belongs = [&](const ParameterInfo& p) {
      return p.name.starts_with(component.prefix);
    };
    if (std::ranges::any_of(parameters, belongs)) found.push_back(component);
  }
  if (found.empty()) found.emplace_back();
  return found;
}

}  // namespace flyweight
