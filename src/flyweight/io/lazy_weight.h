#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "flyweight/io/mapping.h"
#include "flyweight/quant/device_copy.h"
#include "flyweight/quant/quantize.h"

namespace flyweight {

class LazyWeight;

/// Where a placed weight lives between uses, and how it gets to where it runs.
class Residence {
 public:
  virtual ~Residence() = default;
  [[nodiscard]] virtual at::Device device() const = 0;
  /// Whether what `fetch` returns lies in a staging buffer, and so must be let go of soon.
  [[nodiscard]] virtual bool streams() const = 0;
  /// Whether values from a file may be a mapping of it, or must be read.
  [[nodiscard]] virtual bool maps() const = 0;
  virtual Weight fetch(const LazyWeight& weight, bool backward) = 0;
};

/// A weight as the way to make it: memory, a place in a file, or a step from another such weight.
/// Its values never change, and are made when first needed, so one that has a file behind it
/// can be dropped and made again.
class LazyWeight : public std::enable_shared_from_this<LazyWeight> {
 public:
  using Pointer = std::shared_ptr<LazyWeight>;
  using Step = std::function<Weight(const Weight&)>;

  explicit LazyWeight(Weight values);
  LazyWeight(FileTensor codes, const at::Tensor& scales, Layout layout);
  /// `form` describes what `step` makes.
  LazyWeight(Pointer parent, Weight form, Step step);

  /// Its format, shape and size, on the meta device.
  [[nodiscard]] const Weight& form() const { return form_; }
  [[nodiscard]] at::Device device() const;

  /// The first weight of its chain of steps.
  [[nodiscard]] const LazyWeight& root() const { return parent_ ? parent_->root() : *this; }
  [[nodiscard]] const Pointer& parent() const { return parent_; }
  /// A root's place in its file or in memory: one of the two.
  [[nodiscard]] const std::optional<FileTensor>& file() const { return file_; }
  [[nodiscard]] const std::optional<Weight>& memory() const { return memory_; }
  [[nodiscard]] const at::Tensor& file_scales() const { return file_scales_; }

  /// The values for a layer's use, on `device()`. Unless it is placed, they are kept.
  [[nodiscard]] Weight for_use(bool backward = false) const;
  /// The values, on any device, without keeping them.
  [[nodiscard]] Weight values() const;
  /// The values that the root's codes give, wherever those have been brought.
  [[nodiscard]] Weight made_from(const at::Tensor& root_codes) const;

  [[nodiscard]] std::optional<Weight> kept() const;
  void keep(std::optional<Weight> values) const;
  /// Lets go of the kept values, and of their pages if they are mapped.
  void drop() const;

  [[nodiscard]] std::shared_ptr<Residence> residence() const;
  void set_residence(std::shared_ptr<Residence> residence);

  /// Lazy if it has a file behind it; otherwise done now, so that the source can be freed.
  [[nodiscard]] Pointer quantized(Quantization target);
  /// The same, unless it takes no more room as it is.
  [[nodiscard]] Pointer narrowed(Quantization target);
  /// Itself, or its values in that device's memory.
  [[nodiscard]] Pointer to(at::Device device);
  /// The same values from the same source, to be placed apart from this one.
  [[nodiscard]] Pointer twin() const;

 private:
  Weight form_;
  std::optional<Weight> memory_;
  std::optional<FileTensor> file_;
  at::Tensor file_scales_;
  Pointer parent_;
  Step step_;

  mutable DeviceCopy device_scales_;
  mutable std::mutex mutex_;
  mutable std::optional<Weight> kept_;
  std::shared_ptr<Residence> residence_;
};

}  // namespace flyweight
