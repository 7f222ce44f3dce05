#pragma once

#include "flyweight/adapters/live_weight.h"
#include "flyweight/memory/plan.h"

namespace flyweight {

/// One tensor of the models to be placed.
struct ModelTensor {
  std::string name;  ///< with its component's prefix
  std::string component;
  LayerKind layer = LayerKind::kOther;
  std::shared_ptr<LiveWeight> weight;  ///< null for a tensor that only its owner can move
  std::int64_t plain_bytes = 0;        ///< the size of such a tensor
  std::string pinned_device = {};

  /// Vectors are too small to be worth a transfer.
  [[nodiscard]] bool can_stream() const;
};

/// Tensors grouped into blocks, in the order of their first tensors.
struct Inventory {
  std::vector<BlockSizes> blocks;
  std::vector<std::size_t> block_of;  ///< for each tensor
};

/// `block_names` are the modules that may run on any device. If there are none, they are the
/// numbered members of the models' large lists.
Inventory take_inventory(std::span<const ModelTensor> tensors,
                         std::set<std::string> block_names = {});

/// What the process can still have, and what these blocks have of it already.
std::int64_t default_ram_bytes(const Inventory& inventory);

}  // namespace flyweight
