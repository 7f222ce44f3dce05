#include "flyweight/pipeline/stages.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <malloc.h>

#include <algorithm>

#include "flyweight/kernels/matrix.h"
#include "flyweight/memory/size.h"

namespace flyweight {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

/// What a process gains as it works, besides tensors: torch's code as it is paged in, oneDNN's
/// compiled kernels, and the working memory that each thread keeps.
std::int64_t growth_allowance_bytes(const Resources& resources) {
  const bool has_gpu = !std::ranges::all_of(resources.devices, &at::Device::is_cpu);
  return (has_gpu ? 768 : 128) * kMiB + 8 * kMiB * at::get_num_threads();
}

std::int64_t fixed_bytes(const Inventory& inventory) {
  std::int64_t bytes = 0;
  for (const BlockSizes& block : inventory.blocks) bytes += block.fixed_bytes;
  return bytes;
}

std::int64_t source_bytes(const Inventory& inventory) {
  std::int64_t bytes = 0;
  for (const BlockSizes& block : inventory.blocks) bytes += block.source_bytes;
  return bytes;
}

std::vector<DeviceBudget> given_budgets(const Resources& resources) {
  std::vector<std::string> names(resources.devices.size());
  std::ranges::transform(resources.devices, names.begin(), &at::Device::str);
  return device_budgets(names, resources.vram_bytes);
}

Budgets whole_budgets(const Resources& resources) {
  Budgets budgets;
  budgets.devices = given_budgets(resources);
  for (DeviceBudget& budget : budgets.devices) {
    if (budget.is_cpu()) continue;
    const at::Device device(budget.name);
    // Starting a device and its libraries takes memory on both sides, which is then counted.
    const at::Tensor one = at::ones({1, 1}, device);
    one.mm(one);
    at::accelerator::emptyCache();
    if (resources.vram_bytes.empty()) {
      budget.bytes =
          static_cast<std::int64_t>(at::accelerator::getMemoryInfo(device.index()).first);
    }
    budget.taken_bytes = budget.bytes / 16;  // the allocator's rounding, and libraries' workspaces
  }
  malloc_trim(0);
  budgets.ram_bytes = resources.ram_bytes.value_or(resident_bytes() + available_ram_bytes());
  // Rounded, so that the smallest budget that one run names also works for the next.
  budgets.taken_ram_bytes =
      kernels::round_up(resident_bytes(), 16 * kMiB) + growth_allowance_bytes(resources);
  budgets.other_models_bytes = 0;
  return budgets;
}

}  // namespace

Resources Resources::checked() const {
  Resources result = *this;
  const bool wants_gpu = devices.empty() || !std::ranges::all_of(devices, &at::Device::is_cpu);
  const int gpus = wants_gpu && at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  if (devices.empty()) result.devices = {gpus > 0 ? at::kCUDA : at::kCPU};
  for (at::Device& device : result.devices) {
    if (device.is_cpu()) continue;
    if (!device.has_index()) device.set_index(0);
    TORCH_CHECK_VALUE(device.is_cuda() && device.index() < gpus, "The device ", device,
                      " cannot be used: this machine has the CPU and ", gpus,
                      " CUDA devices that torch can use.");
    at::globalContext().lazyInitDevice(at::kCUDA);
  }
  given_budgets(result);  // throws if they do not suit the devices
  return result;
}

Stages::Stages(std::span<const Stage> stages, const Resources& resources) {
  const Budgets whole = whole_budgets(resources);
  std::vector<Inventory> inventories;
  std::int64_t all_fixed_bytes = 0;
  for (const Stage& stage : stages) {
    all_fixed_bytes += fixed_bytes(inventories.emplace_back(take_inventory(stage.tensors)));
  }

  std::vector<Plan> plans;
  std::optional<BudgetError> worst;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    Budgets budgets = whole;
    if (stages[i].use != Stage::Use::kMain) budgets.devices.resize(1);
    budgets.used_once = stages[i].use == Stage::Use::kOnce;
    // Allocators hold up to half as much again as is in use.
    budgets.reserve_bytes = stages[i].activation_bytes * 3 / 2 + stages[i].held_bytes;
    // The plan counts the stage's own vectors and adapters, which the process has already.
    budgets.taken_ram_bytes -= source_bytes(inventories[i]);
    if (std::ranges::all_of(budgets.devices, &DeviceBudget::is_cpu))
      budgets.taken_ram_bytes -= fixed_bytes(inventories[i]);
    budgets.devices.front().taken_bytes += all_fixed_bytes - fixed_bytes(inventories[i]);
    try {
      plans.push_back(make_plan(inventories[i].blocks, budgets));
    } catch (const BudgetError& error) {
      if (!worst || error.shortfall_bytes() > worst->shortfall_bytes()) worst = error;
    }
  }
  if (worst) throw BudgetError(*worst);

  for (std::size_t i = 0; i < stages.size(); ++i) {
    placed_.emplace(stages[i].name,
                    Placed{plans[i], Placement(stages[i].tensors, inventories[i], plans[i])});
    if (stages[i].use == Stage::Use::kMain) main_ = stages[i].name;
  }
}

std::int64_t Stages::held_by_main(const std::string& memory) const {
  if (!main_is_held_) return 0;
  const std::vector<MemoryUse>& uses = plan(main_).memories;
  const auto use = std::ranges::find(uses, memory, &MemoryUse::name);
  return use == uses.end() ? 0 : use->weight_bytes + use->staging_bytes;
}

std::int64_t Stages::enter(const std::string& name, std::int64_t wanted_bytes) {
  const std::vector<MemoryUse>& uses = plan(name).memories;  // the first is where it runs
  const auto spare_bytes = [&](const MemoryUse& use) {
    return use.free_bytes() - (name == main_ ? 0 : held_by_main(use.name));
  };
  if (const std::string last = std::exchange(current_, name);
      !last.empty() && last != name && last != main_) {
    placed_.at(last).placement.drain();
  }
  const bool fits =
      spare_bytes(uses.front()) >= wanted_bytes &&
      std::ranges::all_of(uses, [&](const MemoryUse& use) { return spare_bytes(use) >= 0; });
  if (!fits && std::exchange(main_is_held_, false)) placed_.at(main_).placement.drain();
  main_is_held_ = main_is_held_ || name == main_;
  // Each stage's tensors have other sizes, so what the last one left in an allocator would be
  // wasted.
  malloc_trim(0);
  if (uses.size() > 1) at::accelerator::emptyCache();
  return spare_bytes(uses.front());
}

void Stages::drain() {
  for (auto& [name, placed] : placed_) placed.placement.drain();
  main_is_held_ = false;
}

}  // namespace flyweight
