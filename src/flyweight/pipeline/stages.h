// Sharing one budget among models that run in turn.
#pragma once

#include "flyweight/memory/placement.h"

namespace flyweight {

/// What the whole process may use.
struct Resources {
  std::vector<at::Device> devices = {};  ///< by default the first GPU, or else the CPU
  /// For each GPU, or one for all. By default, what is free.
  std::vector<std::int64_t> vram_bytes = {};
  /// The process's peak resident size. By default, what it has and what is available.
  std::optional<std::int64_t> ram_bytes = std::nullopt;

  /// With its devices named in full. Throws for one that this machine lacks.
  [[nodiscard]] Resources checked() const;
};

struct Stage {
  enum class Use : std::uint8_t {
    kOnce,      ///< each weight, so all of them stream
    kRepeated,  ///< kept while the stage runs
    kMain,      ///< also kept while others run, if there is room; and split over the devices
  };

  std::string name;
  std::span<const ModelTensor> tensors;
  Use use = Use::kOnce;
  std::int64_t activation_bytes = 0;
  std::int64_t held_bytes = 0;  ///< of large tensors that live long, and so leave no gaps
};

/// A plan for each stage, each within the whole budget.
class Stages {
 public:
  /// No weight may be kept at this time. Throws a BudgetError for the stage that needs the most.
  Stages(std::span<const Stage> stages, const Resources& resources);

  /// Makes room for a stage and, if that can be, for `wanted_bytes` more where it runs. Returns how
  /// many bytes are spare there.
  std::int64_t enter(const std::string& name, std::int64_t wanted_bytes = 0);

  /// Lets go of every weight.
  void drain();

  [[nodiscard]] const Plan& plan(const std::string& name) const { return placed_.at(name).plan; }

 private:
  struct Placed {
    Plan plan;
    Placement placement;
  };

  /// What the main stage holds of one memory between its turns.
  [[nodiscard]] std::int64_t held_by_main(const std::string& memory) const;

  std::map<std::string, Placed> placed_;
  std::string main_, current_;
  bool main_is_held_ = false;
};

}  // namespace flyweight
