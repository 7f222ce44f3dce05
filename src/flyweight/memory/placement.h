#pragma once

#include "flyweight/memory/inventory.h"
#include "flyweight/memory/transfer.h"

namespace flyweight {

/// A plan carried out. Nothing moves at once: each weight goes to its home when it is first used,
/// and weights that stream are read ahead of the layers that ask for them.
class Placement {
 public:
  using TransferMaker = std::function<std::unique_ptr<Transfer>(at::Device, std::int64_t bytes)>;

  /// Replaces any earlier placement of these weights. They keep it alive.
  Placement(std::span<const ModelTensor> tensors, const Inventory& inventory, const Plan& plan,
            const TransferMaker& transfers = make_transfer);

  /// Waits for all transfers, then frees the buffers, the threads and every weight that can be made
  /// again. The next use starts afresh.
  void drain();

  class Shared;

 private:
  std::shared_ptr<Shared> shared_;
};

}  // namespace flyweight
