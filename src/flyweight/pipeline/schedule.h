#pragma once

#include "flyweight/io/config.h"

namespace flyweight {

/// The noise levels of flow matching with Euler's method.
class Schedule {
 public:
  /// From a scheduler_config.json, or else as FLUX.1-dev or schnell has it.
  Schedule(const Config& config, bool is_dev);

  /// From about 1 down to 0: one more than `steps`.
  [[nodiscard]] std::vector<double> sigmas(std::int64_t steps, std::int64_t image_tokens) const;

  /// What the model is told at this level.
  [[nodiscard]] double time_of(double sigma) const { return sigma * time_scale_; }

 private:
  bool depends_on_size_;
  bool exponential_;
  double shift_, base_shift_, max_shift_, base_tokens_, max_tokens_, last_sigma_, time_scale_;
};

}  // namespace flyweight
