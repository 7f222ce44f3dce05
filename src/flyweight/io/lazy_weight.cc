#include "flyweight/io/lazy_weight.h"

#include <ATen/EmptyTensor.h>

namespace flyweight {

LazyWeight::LazyWeight(Weight values)
    : form_(outline(values.layout(), values.scaling())), memory_(std::move(values)) {}

LazyWeight::LazyWeight(FileTensor codes, const at::Tensor& scales, Layout layout)
    : form_(at::detail::empty_meta(codes.shape, codes.type), scales, std::move(layout)),
      file_(std::move(codes)),
      file_scales_(scales) {}

LazyWeight::LazyWeight(Pointer parent, Weight form, Step step)
    : form_(std::move(form)),
      parent_(std::move(parent)),
      step_(std::move(step)),
      residence_(parent_->residence()) {}

at::Device LazyWeight::device() const {
  const std::optional<Weight>& source = root().memory_;
  if (source && source->device().is_meta()) return at::kMeta;
  if (const auto place = residence()) return place->device();
  return source ? source->device() : at::kCPU;
}

Weight LazyWeight::for_use(bool backward) const {
  if (const auto place = residence(); place && !device().is_meta())
    return place->fetch(*this, backward);
  Weight weight = values();
  if (!memory_) keep(weight);
  return weight;
}

Weight LazyWeight::values() const {
  const std::optional<Weight> ready = kept();
  // Reading a mapping of a file that has been overwritten gives other weights, or a crash.
  if (file_ && (!ready || is_mapped(ready->codes()))) file_->require_unchanged();
  if (ready) return *ready;
  if (memory_) return *memory_;
  if (const auto place = residence(); file_) {
    return made_from(!place || place->maps() ? file_->map() : file_->read_in_place_of_map());
  }
  const Weight source = parent_->values();
  Weight made = step_(source);
  release_pages(source.codes());
  return made;
}

Weight LazyWeight::made_from(const at::Tensor& root_codes) const {
  if (parent_) return step_(parent_->made_from(root_codes));
  const at::Tensor& scales = memory_ ? memory_->scales() : file_scales_;
  return {root_codes, device_scales_.of(scales, root_codes.device()), form_.layout()};
}

std::optional<Weight> LazyWeight::kept() const {
  const std::scoped_lock lock(mutex_);
  return kept_;
}

void LazyWeight::keep(std::optional<Weight> values) const {
  const std::scoped_lock lock(mutex_);
  kept_.swap(values);  // the old ones are freed outside the lock
}

void LazyWeight::drop() const {
  if (const std::optional<Weight> old = kept()) release_pages(old->codes());
  keep(std::nullopt);
}

std::shared_ptr<Residence> LazyWeight::residence() const {
  const std::scoped_lock lock(mutex_);
  return residence_;
}

void LazyWeight::set_residence(std::shared_ptr<Residence> residence) {
  const std::scoped_lock lock(mutex_);
  residence_.swap(residence);
}

LazyWeight::Pointer LazyWeight::quantized(Quantization target) {
  if (form_.format() == target.format && form_.scaling() == target.scaling)
    return shared_from_this();
  Weight form = outline(form_.layout().as(target.format), target.scaling);
  if (!root().file_) {
    return std::make_shared<LazyWeight>(device().is_meta() ? form : quantize(values(), target));
  }
  drop();
  return std::make_shared<LazyWeight>(
      shared_from_this(), std::move(form),
      [target](const Weight& source) { return quantize(source, target); });
}

LazyWeight::Pointer LazyWeight::narrowed(Quantization target) {
  const bool narrower =
      c10::elementSize(traits(target.format).code_type) < form_.codes().itemsize();
  return narrower ? quantized(target) : shared_from_this();
}

LazyWeight::Pointer LazyWeight::to(at::Device device) {
  if (device == this->device()) return shared_from_this();
  if (device.is_meta()) return std::make_shared<LazyWeight>(form_);
  const Weight source = values();
  auto moved = std::make_shared<LazyWeight>(source.to(device));
  release_pages(source.codes());
  return moved;
}

LazyWeight::Pointer LazyWeight::twin() const {
  Pointer copy = parent_ ? std::make_shared<LazyWeight>(parent_->twin(), form_, step_)
                 : file_ ? std::make_shared<LazyWeight>(*file_, file_scales_, form_.layout())
                         : std::make_shared<LazyWeight>(*memory_);
  copy->keep(kept());
  copy->set_residence(residence());
  return copy;
}

}  // namespace flyweight
