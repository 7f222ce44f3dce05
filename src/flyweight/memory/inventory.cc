#include "flyweight/memory/inventory.h"

#include <algorithm>

#include "flyweight/adapters/algebras/lora.h"
#include "flyweight/kernels/cpu/integer_product.h"
#include "flyweight/memory/size.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

std::int64_t size_of(const ModelTensor& tensor) {
  return tensor.weight ? tensor.weight->stored()->form().stored_bytes() : tensor.plain_bytes;
}

std::int64_t size_of(const Patch& patch) {
  std::int64_t bytes = 0;
  for (const auto& [role, tensor] : patch.tensors)
    bytes += static_cast<std::int64_t>(tensor.nbytes());
  for (const Patch& part : patch.parts) bytes += size_of(part);
  return bytes;
}

/// The modules around a tensor within its component, the outermost first.
std::vector<std::string> enclosing_modules(const ModelTensor& tensor) {
  std::vector<std::string> modules;
  const std::size_t start = tensor.component.empty() ? 0 : tensor.component.size() + 1;
  for (std::size_t dot = tensor.name.find('.', start); dot != std::string::npos;
       dot = tensor.name.find('.', dot + 1)) {
    modules.push_back(tensor.name.substr(0, dot));
  }
  return modules;
}

std::string list_of(const std::string& member) { return member.substr(0, member.rfind('.') + 1); }

bool is_numbered(const std::string& module) {
  return module.find_first_not_of("0123456789", list_of(module).size()) == std::string::npos;
}

/// Small lists are embedders and heads. A component with no large list has its children as blocks.
std::set<std::string> find_blocks(std::span<const ModelTensor> tensors) {
  constexpr std::int64_t kLeastShareOfList = 20;  // one part in this many
  std::map<std::string, std::int64_t> component_bytes;
  std::map<std::string, std::int64_t> list_bytes;
  std::map<std::string, std::string> members;  // with their components
  for (const ModelTensor& tensor : tensors) {
    component_bytes[tensor.component] += size_of(tensor);
    const std::vector<std::string> modules = enclosing_modules(tensor);
    const auto member = std::ranges::find_if(modules, is_numbered);
    if (member == modules.end()) continue;
    members[*member] = tensor.component;
    list_bytes[list_of(*member)] += size_of(tensor);
  }
  std::set<std::string> blocks;
  std::set<std::string> with_lists;
  for (const auto& [member, component] : members) {
    if (list_bytes[list_of(member)] * kLeastShareOfList < component_bytes[component]) continue;
    blocks.insert(member);
    with_lists.insert(component);
  }
  for (const ModelTensor& tensor : tensors) {
    const std::vector<std::string> modules = enclosing_modules(tensor);
    if (!with_lists.contains(tensor.component) && !modules.empty()) blocks.insert(modules.front());
  }
  return blocks;
}

void add_scratch(const ModelTensor& tensor, BlockSizes& block) {
  const LazyWeight::Pointer stored = tensor.weight->stored();
  const Recipe outline = tensor.weight->outline();
  const std::int64_t f32_bytes = 4 * c10::multiply_integers(outline.shape);
  std::int64_t building = 0;
  for (const LazyWeight* step = stored.get(); step->parent(); step = step->parent().get()) {
    building += step->form().stored_bytes();
  }
  const bool on_device_in_f32 = building > 0;
  // Strengths change without a new plan, so edits count even at zero.
  const auto builds_weight = [&](const auto& edit) {
    return !is_low_rank(edit->patch) &&
           (tensor.weight->merged() || !edit->patch.algebra->has_product(edit->patch, kManyTokens));
  };
  if (std::ranges::any_of(tensor.weight->edits(), builds_weight)) building += 3 * f32_bytes;

  const bool is_matrix = outline.shape.size() == 2 && tensor.layer != LayerKind::kTransposedLinear;
  const std::int64_t packed_input =
      3 * kernels::IntegerProduct::kMostTokens * column_count(outline.shape);
  const std::int64_t decoded = tensor.layer == LayerKind::kEmbedding ? 0 : f32_bytes;
  block.cpu_scratch_bytes =
      std::max(block.cpu_scratch_bytes,
               building + (is_matrix ? std::min(packed_input, decoded / 2) : decoded));
  block.device_scratch_bytes =
      std::max(block.device_scratch_bytes, building + 2 * (on_device_in_f32 ? f32_bytes : decoded));
}

void add_weight(const ModelTensor& tensor, std::set<const void*>& counted, BlockSizes& block) {
  for (const auto& edit : tensor.weight->edits()) {
    block.fixed_bytes += size_of(edit->patch);
    if (tensor.weight->merged()) block.merged_adapter_bytes += size_of(edit->patch);
  }
  add_scratch(tensor, block);
  const LazyWeight::Pointer stored = tensor.weight->stored();
  if (!counted.insert(stored.get()).second) return;  // tied
  const std::int64_t bytes = stored->form().stored_bytes();
  if (!tensor.can_stream()) {
    block.fixed_bytes += bytes;
    return;
  }
  // A weight that has not been loaded yet will have a file.
  const LazyWeight& root = stored->root();
  const bool in_memory = root.memory() && !root.memory()->device().is_meta();
  block.weight_bytes += bytes;
  if (in_memory) block.source_bytes += root.form().stored_bytes();
  if (!in_memory || stored->parent()) block.host_bytes += bytes;
  const std::int64_t transfer = std::max(bytes, root.form().stored_bytes()) + kDiskBlockBytes;
  block.staging_bytes = std::max(block.staging_bytes, kernels::round_up(transfer, kDiskBlockBytes));
}

}  // namespace

bool ModelTensor::can_stream() const {
  return weight && pinned_device.empty() && weight->stored()->form().shape().size() >= 2;
}

Inventory take_inventory(std::span<const ModelTensor> tensors, std::set<std::string> block_names) {
  if (block_names.empty()) block_names = find_blocks(tensors);
  std::set<std::string> around_blocks;
  for (const std::string& name : block_names) {
    for (std::size_t dot = name.find('.'); dot != std::string::npos;
         dot = name.find('.', dot + 1)) {
      around_blocks.insert(name.substr(0, dot));
    }
  }
  Inventory inventory;
  std::map<std::string, std::size_t> index_of;
  std::set<const void*> counted;
  for (const ModelTensor& tensor : tensors) {
    // Outside the blocks, a group is the outermost module that has no block in it.
    const std::vector<std::string> modules = enclosing_modules(tensor);
    const auto module = std::ranges::find_if(modules, [&](const std::string& name) {
      return block_names.contains(name) || !around_blocks.contains(name);
    });
    const std::string name =
        module == modules.end() || !tensor.pinned_device.empty() ? tensor.name : *module;
    const auto [entry, is_new] = index_of.emplace(name, inventory.blocks.size());
    if (is_new)
      inventory.blocks.push_back(
          {name, tensor.component, block_names.contains(name), tensor.pinned_device});
    inventory.block_of.push_back(entry->second);
    BlockSizes& block = inventory.blocks[entry->second];
    block.fixed_bytes += tensor.plain_bytes;
    if (tensor.weight) add_weight(tensor, counted, block);
  }
  return inventory;
}

std::int64_t default_ram_bytes(const Inventory& inventory) {
  std::int64_t bytes = available_ram_bytes();
  for (const BlockSizes& block : inventory.blocks) bytes += block.source_bytes;
  return bytes;
}

}  // namespace flyweight
