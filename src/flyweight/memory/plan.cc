#include "flyweight/memory/plan.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <numeric>

#include "flyweight/io/file.h"
#include "flyweight/io/text.h"
#include "flyweight/kernels/matrix.h"
#include "flyweight/memory/split.h"

namespace flyweight {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

using Blocks = std::vector<PlacedBlock*>;
using Cost = std::int64_t BlockSizes::*;

std::int64_t total(const Blocks& blocks, Cost cost) {
  std::int64_t sum = 0;
  for (const PlacedBlock* block : blocks) sum += block->sizes.*cost;
  return sum;
}

std::int64_t largest(const Blocks& blocks, Cost cost) {
  std::int64_t most = 0;
  for (const PlacedBlock* block : blocks) most = std::max(most, block->sizes.*cost);
  return most;
}

template <class Predicate>
Blocks select(Plan& plan, const Predicate& wanted) {
  Blocks blocks;
  for (PlacedBlock& block : plan.blocks) {
    if (std::invoke(wanted, block)) blocks.push_back(&block);
  }
  return blocks;
}

std::map<std::string, Blocks> by_component(const Blocks& blocks) {
  std::map<std::string, Blocks> groups;
  for (PlacedBlock* block : blocks) groups[block->sizes.component].push_back(block);
  return groups;
}

/// The host's side of a GPU's staging buffer. Pinned allocations round up to a power of two.
std::int64_t pinned_bytes(std::int64_t staging_bytes) {
  if (staging_bytes == 0) return 0;
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(staging_bytes + kDiskBlockBytes));
}

std::int64_t reserve_for(const Budgets& budgets, std::int64_t budget_bytes) {
  return budgets.reserve_bytes.value_or(std::min(budget_bytes / 4, 4096 * kMiB));
}

std::int64_t room_for_other_models(const Budgets& budgets) {
  constexpr std::int64_t kDefaultBytes = 1'500'000'000;  // three tenths of five billion weights
  const DeviceBudget& first = budgets.devices.front();
  const auto gpus = std::ranges::count(budgets.devices, false, &DeviceBudget::is_cpu);
  if (gpus < 2 || first.is_cpu()) return 0;
  return budgets.other_models_bytes.value_or(std::min(kDefaultBytes, first.bytes / 4));
}

/// A CPU beside GPUs is far slower than they are, so it weighs only what they cannot hold.
std::vector<std::int64_t> split_capacities(const Budgets& budgets, std::int64_t model_bytes) {
  std::int64_t overflow = model_bytes;
  for (const DeviceBudget& device : budgets.devices) {
    if (!device.is_cpu()) overflow -= device.bytes - reserve_for(budgets, device.bytes);
  }
  std::vector<std::int64_t> capacities;
  for (const DeviceBudget& device : budgets.devices) {
    const std::int64_t usable =
        device.is_cpu() ? device.bytes : device.bytes - reserve_for(budgets, device.bytes);
    capacities.push_back(std::max<std::int64_t>(0, device.bytes == 0 ? overflow : usable));
  }
  return capacities;
}

/// Splits the largest component's blocks. All else runs on the first device.
void assign_devices(Plan& plan, const Budgets& budgets) {
  Blocks main;
  for (const auto& [name, blocks] : by_component(select(plan, [](const auto&) { return true; }))) {
    if (main.empty() ||
        total(blocks, &BlockSizes::weight_bytes) > total(main, &BlockSizes::weight_bytes))
      main = blocks;
  }
  std::int64_t first_load = room_for_other_models(budgets);
  std::int64_t split_load = 0;
  Blocks splitting;
  std::vector<std::int64_t> sizes;
  for (PlacedBlock* block : main) {
    const std::int64_t bytes = block->sizes.weight_bytes + block->sizes.fixed_bytes;
    if (!block->sizes.pinned_device.empty()) continue;
    (block->sizes.splits ? split_load : first_load) += bytes;
    if (!block->sizes.splits) continue;
    splitting.push_back(block);
    sizes.push_back(bytes);
  }
  const std::vector<std::size_t> devices =
      split_blocks(sizes, split_capacities(budgets, first_load + split_load), first_load);
  for (std::size_t i = 0; i < devices.size(); ++i)
    splitting[i]->device = budgets.devices[devices[i]].name;
}

/// Block order repeats, so no cache would help: a fixed set stays. It is spread evenly, so that
/// reading overlaps with computing all the way through. Returns the bytes kept.
std::int64_t keep_evenly(const Blocks& blocks, Cost cost, std::int64_t room, Home home) {
  const double share = static_cast<double>(room) /
                       static_cast<double>(std::max<std::int64_t>(1, total(blocks, cost)));
  std::int64_t kept = 0;
  std::int64_t passed = 0;
  const auto keep_within = [&](PlacedBlock& block, std::int64_t limit) {
    if (block.home == home || kept + block.sizes.*cost > limit) return;
    block.home = home;
    kept += block.sizes.*cost;
  };
  for (PlacedBlock* block : blocks) {
    passed += block->sizes.*cost;
    keep_within(*block,
                std::min(room, static_cast<std::int64_t>(share * static_cast<double>(passed))));
  }
  for (PlacedBlock* block : blocks) keep_within(*block, room);
  return kept;
}

/// Keeps what fits of `blocks` in one memory. `transfer_bytes` is the largest that streaming the
/// others would need. Afterwards the memory's free bytes are negative if that cannot work.
void fill(Plan& plan, MemoryUse& memory, const Blocks& blocks, Cost cost, Home home,
          std::int64_t transfer_bytes, const Budgets& budgets, bool least_staging) {
  const std::map<std::string, Blocks> components = by_component(blocks);
  std::int64_t largest_component = 0;
  for (const auto& [name, group] : components)
    largest_component = std::max(largest_component, total(group, cost));
  const auto room_left = [&] {
    return budgets.used_once ? 0 : std::max<std::int64_t>(0, memory.free_bytes());
  };
  if (largest_component > room_left()) {
    // Four transfers in flight hide the unevenness of layers.
    const std::int64_t ample =
        std::max(2 * transfer_bytes, std::min(4 * transfer_bytes, 512 * kMiB));
    const std::int64_t staging =
        std::clamp(least_staging ? 0 : memory.free_bytes(), transfer_bytes, ample);
    memory.staging_bytes += staging;
  }
  const std::int64_t room = room_left();
  std::int64_t all_kept = 0;
  std::int64_t most_kept = 0;
  for (const auto& [name, group] : components) {
    const std::int64_t kept = keep_evenly(group, cost, room, home);
    all_kept += kept;
    most_kept = std::max(most_kept, kept);
  }
  plan.components_give_way = plan.components_give_way || all_kept > room;
  memory.weight_bytes += all_kept > room ? most_kept : all_kept;
}

Plan draft(const std::vector<BlockSizes>& sizes, const Budgets& budgets, bool least_staging) {
  Plan plan;
  for (const BlockSizes& block : sizes) {
    plan.blocks.push_back(
        {block, block.pinned_device.empty() ? budgets.devices.front().name : block.pinned_device,
         Home::kSource});
  }
  assign_devices(plan, budgets);
  // A pipeline's other models are in the plan, so their room on the first device is theirs to use.
  const bool alone = by_component(select(plan, [](const auto&) { return true; })).size() == 1;

  MemoryUse host{
      .name = "ram", .budget_bytes = budgets.ram_bytes, .taken_bytes = budgets.taken_ram_bytes};
  for (const DeviceBudget& device : budgets.devices) {
    if (device.is_cpu()) continue;
    const Blocks blocks =
        select(plan, [&](const PlacedBlock& b) { return b.device == device.name; });
    const bool is_first = &device == &budgets.devices.front();
    MemoryUse memory{
        .name = device.name, .budget_bytes = device.bytes, .taken_bytes = device.taken_bytes};
    memory.fixed_bytes =
        total(blocks, &BlockSizes::fixed_bytes) + total(blocks, &BlockSizes::merged_adapter_bytes);
    memory.scratch_bytes = largest(blocks, &BlockSizes::device_scratch_bytes);
    memory.reserve_bytes = reserve_for(budgets, device.bytes) +
                           (is_first && alone ? room_for_other_models(budgets) : 0);
    fill(plan, memory, blocks, &BlockSizes::weight_bytes, Home::kDevice,
         largest(blocks, &BlockSizes::staging_bytes), budgets, least_staging);
    host.staging_bytes += pinned_bytes(memory.staging_bytes);
    plan.memories.push_back(memory);
  }

  const Blocks on_cpu = select(plan, &PlacedBlock::runs_on_cpu);
  host.weight_bytes =
      total(select(plan, [](const auto&) { return true; }), &BlockSizes::source_bytes);
  host.fixed_bytes = total(on_cpu, &BlockSizes::fixed_bytes);
  // A GPU's weights pass through the host on their way to their home, and are built there.
  const Blocks on_gpus = select(plan, std::not_fn(&PlacedBlock::runs_on_cpu));
  host.scratch_bytes = std::max(largest(on_cpu, &BlockSizes::cpu_scratch_bytes),
                                largest(on_gpus, &BlockSizes::staging_bytes) +
                                    largest(on_gpus, &BlockSizes::cpu_scratch_bytes));
  if (std::ranges::any_of(budgets.devices, &DeviceBudget::is_cpu))
    host.reserve_bytes = reserve_for(budgets, host.budget_bytes);
  const Blocks homeless =
      select(plan, [](const PlacedBlock& b) { return b.home == Home::kSource; });
  const Blocks from_files =
      select(plan, [](const PlacedBlock& b) { return b.runs_on_cpu() && b.sizes.host_bytes > 0; });
  fill(plan, host, homeless, &BlockSizes::host_bytes, Home::kHost,
       largest(from_files, &BlockSizes::staging_bytes), budgets, least_staging);
  plan.memories.push_back(host);
  return plan;
}

std::int64_t& budget_of(Budgets& budgets, const std::string& memory) {
  const auto device = std::ranges::find(budgets.devices, memory, &DeviceBudget::name);
  return device == budgets.devices.end() ? budgets.ram_bytes : device->bytes;
}

[[noreturn]] void refuse(const std::vector<BlockSizes>& blocks, Budgets budgets) {
  std::string message;
  std::int64_t shortfall_bytes = 0;
  const std::size_t memories = draft(blocks, budgets, true).memories.size();
  for (std::size_t i = 0; i < memories; ++i) {
    const auto use = [&] { return draft(blocks, budgets, true).memories[i]; };
    const MemoryUse given = use();
    if (given.free_bytes() >= 0) continue;
    std::int64_t& budget = budget_of(budgets, given.name);
    std::int64_t too_little = budget;
    std::int64_t enough = std::int64_t{1} << 61;
    while (enough - too_little > 1) {
      budget = std::midpoint(too_little, enough);
      (use().free_bytes() >= 0 ? enough : too_little) = budget;
    }
    budget = enough;
    shortfall_bytes += enough - given.budget_bytes;
    const MemoryUse least = use();
    const std::int64_t unit = enough < 16 * kMiB ? 1024 : kMiB;
    message += c10::str(
        message.empty() ? "" : " ", "A ", given.name == "ram" ? "ram" : given.name + " vram",
        " budget of ", size_text(given.budget_bytes), " is too small. The smallest that works is ",
        kernels::ceil_div(enough, unit), unit == kMiB ? "MiB" : "KiB", " (", enough, " bytes): ",
        least.taken_bytes == 0
            ? ""
            : size_text(least.taken_bytes) + " for the program and what else it holds, ",
        size_text(least.weight_bytes), " of weights that must stay in memory, ",
        size_text(least.fixed_bytes), " of adapters, norms and biases, ",
        size_text(least.staging_bytes + least.scratch_bytes),
        " of staging and scratch, and a reserve of ", size_text(least.reserve_bytes), ".");
  }
  throw BudgetError(message, shortfall_bytes);
}

void check(const std::vector<BlockSizes>& blocks, const Budgets& budgets) {
  TORCH_CHECK_VALUE(!budgets.devices.empty(), "Name at least one device.");
  const auto times_named = [&](const std::string& name) {
    return std::ranges::count(budgets.devices, name, &DeviceBudget::name);
  };
  for (const DeviceBudget& device : budgets.devices) {
    TORCH_CHECK_VALUE(times_named(device.name) == 1, "The device ", device.name,
                      " is named twice.");
  }
  for (const BlockSizes& block : blocks) {
    const std::string& device = block.pinned_device;
    TORCH_CHECK_VALUE(device.empty() || device.starts_with("cpu") || times_named(device) == 1,
                      block.name, " is pinned to ", device, ", which is not among the devices.");
  }
}

}  // namespace

std::vector<DeviceBudget> device_budgets(const std::vector<std::string>& devices,
                                         const std::vector<std::int64_t>& vram) {
  std::vector<DeviceBudget> budgets(devices.size());
  for (std::size_t i = 0; i < devices.size(); ++i) budgets[i].name = devices[i];
  if (vram.empty()) return budgets;
  const bool for_each_device = vram.size() > 1 && vram.size() == devices.size();
  const auto gpus = std::ranges::count(budgets, false, &DeviceBudget::is_cpu);
  TORCH_CHECK_VALUE(for_each_device || gpus > 0,
                    "vram is a GPU's budget, and this runs on the CPU. Give ram instead.");
  TORCH_CHECK_VALUE(for_each_device || vram.size() == 1 || std::ssize(vram) == gpus, "There are ",
                    vram.size(), " vram budgets for ", gpus, " GPUs. Give one, or one for each.");
  std::size_t given = 0;
  for (DeviceBudget& budget : budgets) {
    if (for_each_device || !budget.is_cpu()) budget.bytes = vram[given++ % vram.size()];
  }
  return budgets;
}

std::string PlacedBlock::home_name() const {
  if (home == Home::kDevice) return "device";
  return home == Home::kHost || sizes.source_bytes > 0 ? "host" : "file";
}

std::int64_t Plan::staging_bytes(const std::string& device) const {
  std::int64_t for_cpu = memories.back().staging_bytes;
  for (const MemoryUse& gpu : std::span(memories).first(memories.size() - 1)) {
    if (gpu.name == device) return gpu.staging_bytes;
    for_cpu -= pinned_bytes(gpu.staging_bytes);
  }
  return for_cpu;
}

Plan make_plan(const std::vector<BlockSizes>& blocks, const Budgets& budgets) {
  check(blocks, budgets);
  for (const bool least_staging : {false, true}) {
    Plan plan = draft(blocks, budgets, least_staging);
    if (std::ranges::all_of(plan.memories, [](const MemoryUse& m) { return m.free_bytes() >= 0; }))
      return plan;
  }
  refuse(blocks, budgets);
}

}  // namespace flyweight
