// Where each block lives and runs: a pure function of sizes, devices and budgets.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace flyweight {

/// Weights that are placed together: a block, or a layer outside the blocks.
struct BlockSizes {
  std::string name;
  std::string component;
  bool splits = false;        ///< whether it may run on any device, or only on the first
  std::string pinned_device;  ///< if not empty, where it lives and runs

  std::int64_t weight_bytes = 0;       ///< as its layers use them
  std::int64_t source_bytes = 0;       ///< with no file behind them, and so always in host memory
  std::int64_t host_bytes = 0;         ///< what keeping it in host memory adds to `source_bytes`
  std::int64_t fixed_bytes = 0;        ///< biases, norms and adapters, which stay where it runs
  std::int64_t staging_bytes = 0;      ///< its largest single transfer
  std::int64_t cpu_scratch_bytes = 0;  ///< the most that one of its layers needs while it runs
  std::int64_t device_scratch_bytes = 0;
  std::int64_t merged_adapter_bytes = 0;  ///< a GPU that merges them for each use has them twice
};

struct DeviceBudget {
  std::string name;
  /// For a CPU this only weighs the split, and 0 leaves that to the plan.
  std::int64_t bytes = 0;
  std::int64_t taken_bytes = 0;  ///< of a GPU's budget, by what is not in the plan

  [[nodiscard]] bool is_cpu() const { return name.starts_with("cpu"); }
};

/// `vram` has one size for all GPUs, one for each GPU, or one for each device. If it is empty,
/// every budget is 0.
std::vector<DeviceBudget> device_budgets(const std::vector<std::string>& devices,
                                         const std::vector<std::int64_t>& vram);

struct Budgets {
  std::vector<DeviceBudget> devices;
  std::int64_t ram_bytes = 0;
  /// For activations, wherever blocks run. By default a quarter of the budget, up to 4 GiB.
  std::optional<std::int64_t> reserve_bytes;
  /// Left free on the first of several GPUs. By default it suits FLUX's text encoders and VAE.
  std::optional<std::int64_t> other_models_bytes;
  std::int64_t taken_ram_bytes = 0;  ///< of `ram_bytes`, by what is not in the plan
  bool used_once = false;            ///< each weight is, so none is worth keeping
};

enum class Home : std::uint8_t {
  kDevice,
  kHost,
  kSource,  ///< read from its file, or rebuilt, for each use
};

struct PlacedBlock {
  BlockSizes sizes;
  std::string device;
  Home home = Home::kHost;

  [[nodiscard]] bool runs_on_cpu() const { return device.starts_with("cpu"); }
  [[nodiscard]] bool streams() const {
    return home != (runs_on_cpu() ? Home::kHost : Home::kDevice);
  }
  /// "device", "host" or "file".
  [[nodiscard]] std::string home_name() const;
};

/// How one memory is spent. Host memory is called "ram".
struct MemoryUse {
  std::string name;
  std::int64_t budget_bytes = 0;
  std::int64_t weight_bytes = 0;  ///< the most at any time
  std::int64_t fixed_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t scratch_bytes = 0;
  std::int64_t reserve_bytes = 0;
  std::int64_t taken_bytes = 0;

  [[nodiscard]] std::int64_t free_bytes() const {
    return budget_bytes - weight_bytes - fixed_bytes - staging_bytes - scratch_bytes -
           reserve_bytes - taken_bytes;
  }
};

struct Plan {
  std::vector<PlacedBlock> blocks;
  std::vector<MemoryUse> memories;  ///< each GPU's, then the host's
  /// Whether components take turns in memory, because they do not fit together.
  bool components_give_way = false;

  /// The staging buffer of the blocks that run on `device`.
  [[nodiscard]] std::int64_t staging_bytes(const std::string& device) const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string json() const;
};

/// Its message gives the smallest budgets that would work.
class BudgetError : public c10::ValueError {
 public:
  BudgetError(const std::string& message, std::int64_t shortfall_bytes)
      : c10::ValueError(message), shortfall_bytes_(shortfall_bytes) {}

  [[nodiscard]] std::int64_t shortfall_bytes() const { return shortfall_bytes_; }

 private:
  std::int64_t shortfall_bytes_;
};

/// Throws a BudgetError if the budgets cannot work.
Plan make_plan(const std::vector<BlockSizes>& blocks, const Budgets& budgets);

}  // namespace flyweight
