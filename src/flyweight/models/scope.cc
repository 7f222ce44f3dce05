#include "flyweight/models/scope.h"

#include <algorithm>

#include "flyweight/io/text.h"

namespace flyweight {

Scope::Scope(ModelSource source, const std::string& component, ModelSettings settings,
             ModelWeights& weights)
    : model_(std::make_shared<Model>(Model{std::move(source), component, settings, &weights})),
      stage_(component) {}

Scope Scope::operator/(std::string_view child) const {
  Scope inner = *this;
  inner.prefix_.append(child).push_back('.');
  return inner;
}

Scope Scope::in_stage(std::string stage) const {
  Scope moved = *this;
  moved.stage_ = std::move(stage);
  return moved;
}

bool Scope::has(std::string_view name) const {
  return source().tensors->find(prefix_ + std::string(name)).has_value();
}

std::int64_t Scope::count(std::string_view name) const {
  std::int64_t members = 0;
  while ((*this / members).has(name)) ++members;
  return members;
}

TensorSource Scope::locate(std::string_view name) const {
  const std::optional<TensorSource> found = source().tensors->find(prefix_ + std::string(name));
  TORCH_CHECK_VALUE(found, source().path(), " has no ", prefix_, name,
                    ". It is incomplete, or holds another kind of model.");
  return *found;
}

std::int64_t Scope::size(std::string_view name, std::size_t dimension) const {
  const std::vector<std::int64_t> shape = locate(name).shape;
  TORCH_CHECK_VALUE(dimension < shape.size() && shape[dimension] > 0, "In ", source().path(), ", ",
                    prefix_, name, " cannot have the shape ", at::IntArrayRef(shape), ".");
  return shape[dimension];
}

std::shared_ptr<LiveWeight> Scope::take(std::string_view name, at::IntArrayRef shape,
                                        LayerKind layer) const {
  const std::string own_name = prefix_ + std::string(name);
  const FileComponent& file = *source().tensors;
  const TensorSource& found = model_->taken.emplace_back(locate(name));
  TORCH_CHECK_VALUE(found.fits(shape), "In ", source().path(), ", ", own_name, " is ",
                    at::IntArrayRef(found.shape), ", and the rest of the model needs ", shape, ".");
  LazyWeight::Pointer weight = file.weight(found, shape);
  const ModelSettings& settings = model_->settings;
  if (shape.size() == 1) {
    const Weight stored =
        weight->file() ? weight->made_from(weight->file()->read()) : weight->values();
    weight = std::make_shared<LazyWeight>(Weight(stored.decode(settings.type)));
  } else if (settings.quantize && layer == LayerKind::kLinear &&
             !file.architecture().is_sensitive(own_name)) {
    weight = weight->narrowed(Quantization(*settings.quantize));
  }
  auto live = make_live(std::move(weight));
  live->cell()->set_matmul(settings.matmul);

  ModelWeights& weights = *model_->weights;
  const std::string full_name = model_->component + '.' + own_name;
  weights.parameters.push_back({.name = full_name,
                                .shape = shape.vec(),
                                .layer = layer,
                                .identity = std::ssize(weights.parameters)});
  weights.by_name[full_name] = live;
  // A table's rows are read as they are looked up, so it needs no place.
  if (layer != LayerKind::kEmbedding)
    weights.stages[stage_].push_back({full_name, model_->component, layer, live});
  return live;
}

void Scope::require_config_agrees(const std::string& key, std::int64_t found) const {
  const std::int64_t given = config().get<std::int64_t>(key).value_or(found);
  TORCH_CHECK_VALUE(given == found, config().path().string(), " has ", key, " = ", given,
                    ", but in ", source().path(), " it is ", found,
                    ". The file is incomplete, or the config is another model's.");
}

void Scope::require_all_taken(std::initializer_list<std::string_view> parts) const {
  std::vector<std::string> unused = source().tensors->unused(model_->taken);
  std::erase_if(unused, [&](const std::string& name) {
    return std::ranges::any_of(
        parts, [&](std::string_view part) { return name.find(part) != std::string::npos; });
  });
  TORCH_CHECK_VALUE(unused.empty(), source().path(), " has ", unused.size(),
                    " tensors that this model has no place for: ", some_of(unused),
                    ". It holds a variant that Flyweight cannot run by itself.");
}

}  // namespace flyweight
