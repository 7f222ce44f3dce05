#include "flyweight/pipeline/schedule.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>

namespace flyweight {

Schedule::Schedule(const Config& config, bool is_dev)
    : depends_on_size_(
          config.get<bool>("use_dynamic_shifting").value_or(is_dev && !config.exists())),
      exponential_(config.get<std::string>("time_shift_type") != "linear"),
      shift_(config.get<double>("shift").value_or(1)),
      base_shift_(config.get<double>("base_shift").value_or(0.5)),
      max_shift_(config.get<double>("max_shift").value_or(1.15)),
      base_tokens_(config.get<double>("base_image_seq_len").value_or(256)),
      max_tokens_(config.get<double>("max_image_seq_len").value_or(4096)),
      last_sigma_(config.get<double>("shift_terminal").value_or(0)),
      time_scale_(config.get<double>("num_train_timesteps").value_or(1000)) {
  constexpr const char* kEuler = "FlowMatchEulerDiscreteScheduler";
  const std::string kind = config.get<std::string>("_class_name").value_or(kEuler);
  TORCH_CHECK_VALUE(kind == kEuler, config.path().string(), " asks for ", kind,
                    ", and Flyweight has only ", kEuler, ".");
  for (const char* option : {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas",
                             "invert_sigmas", "stochastic_sampling", "use_flow_sigmas"}) {
    TORCH_CHECK_VALUE(!config.get<bool>(option).value_or(false), config.path().string(), " sets ",
                      option, ", which Flyweight's sampler does not have.");
  }
}

std::vector<double> Schedule::sigmas(std::int64_t steps, std::int64_t image_tokens) const {
  // Larger pictures spend longer at high noise.
  const double mu =
      std::lerp(base_shift_, max_shift_,
                (static_cast<double>(image_tokens) - base_tokens_) / (max_tokens_ - base_tokens_));
  const double shift = !depends_on_size_ ? shift_ : exponential_ ? std::exp(mu) : mu;
  std::vector<double> levels;
  for (std::int64_t left = steps; left > 0; --left) {
    const double t = static_cast<double>(left) / static_cast<double>(steps);
    levels.push_back(shift * t / (1 + (shift - 1) * t));
  }
  if (last_sigma_ != 0 && steps > 1) {
    const double stretch = (1 - last_sigma_) / (1 - levels.back());
    for (double& level : levels) level = 1 - (1 - level) * stretch;
  }
  levels.push_back(0);
  TORCH_CHECK_VALUE(
      std::ranges::all_of(levels, [](double level) { return level >= 0 && level <= 1 + 1e-9; }),
      "The scheduler's settings give noise levels outside 0 to 1 at this size.");
  return levels;
}

}  // namespace flyweight
