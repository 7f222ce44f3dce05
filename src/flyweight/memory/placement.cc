#include "flyweight/memory/placement.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/from_blob.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "flyweight/memory/pinned_slabs.h"
#include "flyweight/memory/size.h"
#include "flyweight/memory/streamer.h"

namespace flyweight {

/// What the weights of one plan have in common.
class Placement::Shared {
 public:
  explicit Shared(const Plan& plan)
      : components_give_way_(plan.components_give_way),
        has_gpu_(plan.memories.size() > 1),
        heap_slack_bytes_(std::max(plan.memories.back().reserve_bytes / 2, kLeastSlackBytes)) {}

  /// The C library keeps freed activations in its heap, and can fail to reuse them for gigabytes.
  /// This hands them back before they outgrow the reserve.
  void contain_heap(std::int64_t weight_bytes) {
    unwatched_bytes_ += weight_bytes;
    if (unwatched_bytes_ < kLeastSlackBytes) return;
    unwatched_bytes_ = 0;
    if (resident_bytes() - resident_after_trim_ < heap_slack_bytes_) return;
    trim_heap();
  }

  void trim_heap() {
    malloc_trim(0);
    resident_after_trim_ = resident_bytes();
  }

  /// Called before a component's weight is used.
  void activate(const std::string& component) {
    if (!components_give_way_) return;
    std::unique_lock lock(mutex_);
    if (std::exchange(active_, component) == component) return;
    lock.unlock();
    release_kept();
  }

  /// `release` undoes the keeping of one weight.
  void note_kept(std::function<void()> release) {
    const std::scoped_lock lock(mutex_);
    releases_.push_back(std::move(release));
  }

  void release_kept() {
    std::unique_lock lock(mutex_);
    const auto releases = std::exchange(releases_, {});
    lock.unlock();
    for (const auto& release : releases) release();
    // The next model's weights have other sizes, and could not use what the allocator holds.
    if (has_gpu_ && !releases.empty()) at::accelerator::emptyCache();
    trim_heap();
  }

  std::map<std::string, std::shared_ptr<Streamer>> streamers;  ///< by memory; fixed once made

 private:
  static constexpr std::int64_t kLeastSlackBytes = 1 << 20;

  const bool components_give_way_;
  const bool has_gpu_;
  const std::int64_t heap_slack_bytes_;
  std::atomic<std::int64_t> unwatched_bytes_ = 0;
  std::atomic<std::int64_t> resident_after_trim_ = 0;
  std::mutex mutex_;
  std::string active_;
  std::vector<std::function<void()>> releases_;
};

namespace {

/// "cpu:1" is a device to a plan, and the CPU to torch.
at::Device device_named(const std::string& name) {
  const at::Device device(name);
  return device.is_cpu() ? at::kCPU : device;
}

Streamer::Source source_in_memory(const at::Tensor& codes) {
  return {static_cast<std::int64_t>(codes.nbytes()), [codes](std::span<std::byte> buffer) {
            if (PinnedSlabs::holds(codes)) return codes;
            return at::from_blob(buffer.data(), codes.sizes(), codes.scalar_type()).copy_(codes);
          }};
}

Streamer::Source source_of(const LazyWeight& root) {
  if (root.memory()) return source_in_memory(root.memory()->codes());
  return {root.file()->stream_bytes(),
          [codes = *root.file()](std::span<std::byte> buffer) { return codes.stream(buffer); }};
}

/// One weight's part of a plan. Weights that are later made from it inherit it.
class PlannedResidence : public Residence {
 public:
  struct Seat {
    std::shared_ptr<Streamer> streamer;  ///< null if nothing is staged for this weight
    std::size_t item = 0;
    std::shared_ptr<PinnedSlabs> slabs =
        nullptr;  ///< its block's, if that is kept on the host for a GPU
  };

  PlannedResidence(std::shared_ptr<Placement::Shared> shared, const PlacedBlock& block, bool fixed,
                   bool maps, Seat seat)
      : shared_(std::move(shared)),
        component_(block.sizes.component),
        device_(device_named(block.device)),
        home_(block.home),
        fixed_(fixed),
        maps_(maps),
        seat_(std::move(seat)) {}

  [[nodiscard]] at::Device device() const override { return device_; }
  [[nodiscard]] bool maps() const override { return maps_; }
  [[nodiscard]] bool streams() const override { return seat_.streamer != nullptr; }

  [[nodiscard]] bool pins() const { return seat_.slabs != nullptr; }

  /// Where its values are kept, if anywhere.
  [[nodiscard]] std::optional<at::Device> home_device() const {
    if (fixed_ || home_ == Home::kDevice) return device_;
    return home_ == Home::kHost ? std::optional<at::Device>(at::kCPU) : std::nullopt;
  }

  Weight fetch(const LazyWeight& weight, bool backward) override {
    if (!fixed_) shared_->activate(component_);
    if (device_.is_cpu()) shared_->contain_heap(weight.form().stored_bytes());
    const std::optional<at::Device> home = home_device();
    if (!home)
      return streams() ? weight.made_from(seat_.streamer->fetch(seat_.item, backward))
                       : weight.values();
    Weight kept = keep(weight, *home);
    if (!streams()) return kept;
    // An item has one source at a time, and tied layers with different adapters can share one.
    const std::scoped_lock lock(mutex_);
    if (staged_from_.lock().get() != &weight) {
      staged_from_ = weight.weak_from_this();
      seat_.streamer->set_source(seat_.item, source_in_memory(kept.codes()));
    }
    return {seat_.streamer->fetch(seat_.item, backward), device_scales_.of(kept.scales(), device_),
            kept.layout()};
  }

  /// Arranges for kept values to be let go of when their component gives way.
  void watch(const LazyWeight& weight) const {
    if (fixed_) return;
    shared_->note_kept([weak = weight.weak_from_this(), seat = seat_] {
      if (const auto alive = weak.lock()) alive->drop();
      if (seat.streamer) seat.streamer->set_source(seat.item, {});
    });
  }

 private:
  Weight keep(const LazyWeight& weight, at::Device home) {
    if (weight.kept()) return weight.values().to(home);
    Weight values = weight.values().to(home);
    // What lives in memory anyway is not held twice.
    if (seat_.slabs && !weight.memory())
      values = values.with_codes(seat_.slabs->copy_of(values.codes()));
    weight.keep(values);
    watch(weight);
    const std::scoped_lock lock(mutex_);
    staged_from_.reset();
    return values;
  }

  const std::shared_ptr<Placement::Shared> shared_;
  const std::string component_;
  const at::Device device_;
  const Home home_;
  const bool fixed_;
  const bool maps_;
  const Seat seat_;
  std::mutex mutex_;
  std::weak_ptr<const LazyWeight> staged_from_;
  DeviceCopy device_scales_;
};

bool is_staged(const ModelTensor& tensor, const PlacedBlock& block) {
  return tensor.can_stream() && block.streams() && !tensor.weight->stored()->device().is_meta() &&
         (!block.runs_on_cpu() || tensor.weight->stored()->root().file());
}

/// For each block that a CUDA device streams from host memory, one slab. Null for the others.
std::vector<std::shared_ptr<PinnedSlabs>> slabs_of_blocks(std::span<const ModelTensor> tensors,
                                                          const Inventory& inventory,
                                                          const Plan& plan) {
  std::vector<std::int64_t> bytes(plan.blocks.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].can_stream()) continue;
    const LazyWeight::Pointer weight = tensors[i].weight->stored();
    if (!weight->memory())
      bytes[inventory.block_of[i]] += PinnedSlabs::room_for(weight->form().stored_bytes());
  }
  std::vector<std::shared_ptr<PinnedSlabs>> slabs(bytes.size());
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const at::Device device = device_named(plan.blocks[i].device);
    if (device.is_cuda() && plan.blocks[i].home == Home::kHost)
      slabs[i] = std::make_shared<PinnedSlabs>(device, bytes[i]);
  }
  return slabs;
}

/// Gives a weight and all that it is made from their residence, and drops what has no place there.
void settle(const LazyWeight::Pointer& weight, const std::shared_ptr<PlannedResidence>& residence,
            bool gives_way) {
  for (LazyWeight* step = weight.get(); step != nullptr; step = step->parent().get()) {
    step->set_residence(residence);
    const std::optional<Weight> kept = step->kept();
    if (!kept) continue;
    // A mapping's pages are neither safe from a read error nor counted while it is unread.
    if (step == weight.get() && !gives_way && kept->device() == residence->home_device() &&
        !residence->pins() && (residence->maps() || !is_mapped(kept->codes()))) {
      residence->watch(*step);
    } else {
      step->drop();
    }
  }
}

}  // namespace

Placement::Placement(std::span<const ModelTensor> tensors, const Inventory& inventory,
                     const Plan& plan, const TransferMaker& transfers)
    : shared_(std::make_shared<Shared>(plan)) {
  // With room for everything on the CPU, weights stay mapped, and processes share their pages.
  const bool roomy =
      !plan.components_give_way && std::ranges::all_of(plan.blocks, [](const PlacedBlock& block) {
        return block.runs_on_cpu() && !block.streams();
      });
  std::vector<std::size_t> order;  // of the tensors with distinct weights
  std::set<const LazyWeight*> seen;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].weight && seen.insert(tensors[i].weight->stored().get()).second)
      order.push_back(i);
  }
  const auto block_of = [&](std::size_t i) -> const PlacedBlock& {
    return plan.blocks[inventory.block_of[i]];
  };
  const auto memory_of = [&](std::size_t i) { return device_named(block_of(i).device).str(); };

  std::map<std::string, std::size_t> items;
  std::map<std::size_t, std::size_t> item_of;
  for (const std::size_t i : order) {
    if (is_staged(tensors[i], block_of(i))) item_of[i] = items[memory_of(i)]++;
  }
  for (const auto& [memory, count] : items) {
    shared_->streamers[memory] = std::make_shared<Streamer>(
        [transfers, device = at::Device(memory), bytes = plan.staging_bytes(memory)] {
          return transfers(device, bytes);
        },
        count);
  }

  const auto slabs = slabs_of_blocks(tensors, inventory, plan);

  // A merged weight's base may be a tied layer's own weight, whose residence must win.
  std::ranges::stable_partition(
      order, [&](std::size_t i) { return tensors[i].weight->merged() != nullptr; });
  for (const std::size_t i : order) {
    const LazyWeight::Pointer weight = tensors[i].weight->stored();
    PlannedResidence::Seat seat;
    if (item_of.contains(i))
      seat = {shared_->streamers.at(memory_of(i)), item_of.at(i), slabs[inventory.block_of[i]]};
    if (seat.streamer && block_of(i).home == Home::kSource)
      seat.streamer->set_source(seat.item, source_of(weight->root()));
    settle(weight,
           std::make_shared<PlannedResidence>(shared_, block_of(i), !tensors[i].can_stream(), roomy,
                                              seat),
           plan.components_give_way);
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].weight) tensors[i].weight->move_edits(device_named(block_of(i).device));
  }
  shared_->trim_heap();
}

void Placement::drain() {
  for (const auto& [memory, streamer] : shared_->streamers) streamer->drain();
  shared_->release_kept();
}

}  // namespace flyweight
