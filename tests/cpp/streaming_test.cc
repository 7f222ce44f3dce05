#include <ATen/ops/from_blob.h>

#include <atomic>
#include <cstring>
#include <future>
#include <numeric>

#include "flyweight/adapters/merge.h"
#include "flyweight/io/weight_file.h"
#include "flyweight/io/weight_writer.h"
#include "flyweight/memory/pinned_slabs.h"
#include "flyweight/memory/placement.h"
#include "flyweight/memory/streamer.h"
#include "flyweight/ops/linear.h"
#include "support.h"

namespace flyweight::testing {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kPage = kDiskBlockBytes;

void dawdle(bool slow) {
  thread_local std::mt19937 engine(1);
  if (slow) std::this_thread::sleep_for(engine() % 300 * 1us);
}

/// A device's stream: work runs later, in order, on another thread.
class Queue {
 public:
  explicit Queue(bool slow) : slow_(slow) {}

  std::shared_future<void> push(std::function<void()> work = [] {}) {
    const std::scoped_lock lock(mutex_);
    last_ = std::async(std::launch::async, [before = last_, work = std::move(work),
                                            slow = slow_]() mutable {
              if (before.valid()) std::exchange(before, {}).wait();
              dawdle(slow);
              work();
            }).share();
    return last_;
  }

 private:
  bool slow_;
  std::mutex mutex_;
  std::shared_future<void> last_;
};

/// A pretend accelerator with memory of its own, a copy stream and a compute stream.
class AsynchronousTransfer : public Transfer {
 public:
  AsynchronousTransfer(std::int64_t bytes, Queue& copies, Queue& compute)
      : host_(make_transfer(at::kCPU, bytes)), device_(bytes), copies_(copies), compute_(compute) {}

  [[nodiscard]] std::span<std::byte> buffer() const override { return host_->buffer(); }

  Delivery deliver(const at::Tensor& staged, std::int64_t offset) override {
    std::byte* target = &device_[offset];
    const auto copied = copies_.push([target, source = staged.data_ptr(), bytes = staged.nbytes()] {
      std::memcpy(target, source, bytes);
    });
    return {at::from_blob(target, staged.sizes(), staged.scalar_type()),
            std::make_unique<Point>(copied, compute_)};
  }

  std::unique_ptr<Fence> mark_compute() override {
    return std::make_unique<Point>(compute_.push(), compute_);
  }

 private:
  class Point : public Fence {
   public:
    Point(std::shared_future<void> done, Queue& compute)
        : done_(std::move(done)), compute_(compute) {}
    [[nodiscard]] bool passed() const override {
      return done_.wait_for(0s) == std::future_status::ready;
    }
    void wait() const override { done_.wait(); }
    void hold_back_compute() const override {
      compute_.push([done = done_] { done.wait(); });
    }

   private:
    std::shared_future<void> done_;
    Queue& compute_;
  };

  std::unique_ptr<Transfer> host_;
  std::vector<std::byte> device_;
  Queue& copies_;
  Queue& compute_;
};

/// Item i is one or two pages, each byte of which is i.
std::shared_ptr<Streamer> numbered_items(std::size_t count,
                                         std::function<std::unique_ptr<Transfer>()> transfer,
                                         const std::function<void(std::size_t)>& on_read) {
  auto streamer = std::make_shared<Streamer>(std::move(transfer), count);
  for (std::size_t item = 0; item < count; ++item) {
    streamer->set_source(item, {kPage * static_cast<std::int64_t>(1 + item % 2),
                                [item, on_read](std::span<std::byte> buffer) {
                                  on_read(item);
                                  std::ranges::fill(buffer, static_cast<std::byte>(item));
                                  return at::from_blob(buffer.data(), {std::ssize(buffer)},
                                                       at::kByte);
                                }});
  }
  return streamer;
}

auto on_host(std::int64_t pages) {
  return [pages] { return make_transfer(at::kCPU, pages * kPage); };
}

bool holds(const void* data, std::size_t bytes, std::size_t item) {
  return std::ranges::count(std::span(static_cast<const std::uint8_t*>(data), bytes), item) ==
         static_cast<std::ptrdiff_t>(bytes);
}

TEST(Streamer, NeverReusesABufferThatADeviceIsStillReading) {
  for (int slow_side = 0; slow_side < 3; ++slow_side) {
    for (const std::int64_t pages : {2, 4, 9}) {
      Queue copies(slow_side == 0);
      Queue compute(slow_side == 1);
      const auto streamer = numbered_items(
          10,
          [&] { return std::make_unique<AsynchronousTransfer>(pages * kPage, copies, compute); },
          [&](std::size_t) { dawdle(slow_side == 2); });
      std::atomic<int> right = 0;
      std::mt19937 engine(1);
      for (std::size_t step = 0; step < 100; ++step) {
        const std::size_t item = step < 60 ? step % 10 : engine() % 10;  // in order, then at random
        const at::Tensor weight = streamer->fetch(item);
        compute.push([&right, data = weight.data_ptr(), bytes = weight.nbytes(), item] {
          right += holds(data, bytes, item) ? 1 : 0;
        });
      }
      streamer->drain();  // waits for the compute stream too
      EXPECT_EQ(right, 100) << slow_side << ' ' << pages;
    }
  }
}

TEST(Streamer, ServesSeveralThreadsWhileBeingDrained) {
  const auto streamer = numbered_items(12, on_host(3), [](std::size_t) { dawdle(true); });
  const auto run = [&](bool backward) {
    for (std::size_t step = 0; step < 150; ++step) {
      const std::size_t item = backward ? 11 - step % 12 : step % 12;
      {
        const at::Tensor weight = streamer->fetch(item, backward);
        dawdle(step % 3 == 0);
        ASSERT_TRUE(holds(weight.data_ptr(), weight.nbytes(), item));
      }
      if (step % 50 == 25) streamer->drain();
    }
  };
  const std::jthread other(run, true);
  run(false);
}

TEST(Streamer, LearnsAnyOrderAndThenReadsEachItemOnceAndAhead) {
  std::mutex mutex;
  std::condition_variable read;
  std::vector<int> reads(30);
  const auto streamer = numbered_items(30, on_host(8), [&](std::size_t item) {
    const std::scoped_lock lock(mutex);
    ++reads[item];
    read.notify_all();
  });
  std::vector<std::size_t> order(30);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(1));
  for (int pass = 0; pass < 2; ++pass) {
    for (const std::size_t item : order) streamer->fetch(item);
  }
  streamer->drain();
  std::ranges::fill(reads, 0);
  for (std::size_t i = 0; i < 20; ++i) {
    streamer->fetch(order[i]);
    std::unique_lock lock(mutex);
    ASSERT_TRUE(read.wait_for(lock, 60s, [&] { return reads[order[i + 1]] > 0; }));
  }
  streamer->drain();
  EXPECT_EQ(std::ranges::max(reads), 1);
}

TEST(Streamer, AFailedReadIsThrownToItsUserAndTriedAgain) {
  std::atomic<bool> failing = true;
  const auto streamer = numbered_items(
      4, on_host(8), [&](std::size_t item) { TORCH_CHECK(!failing || item < 2, "unreadable"); });
  streamer->fetch(0);
  streamer->fetch(1);
  EXPECT_THROW(streamer->fetch(2), c10::Error);
  failing = false;
  for (std::size_t item = 0; item < 4; ++item)
    EXPECT_TRUE(holds(streamer->fetch(item).data_ptr(), kPage, item));
}

TEST(Transfer, CarriesOnWhetherOrNotMemoryCanBePinned) {
  EXPECT_EQ(pinned_if_possible(kPage).fill_(1).sum().item<int>(), kPage);
}

TEST(PinnedSlabs, FillOneSlabBeforeTheNextAndOverwriteNothing) {
  constexpr std::int64_t kBytes = 100'000;
  PinnedSlabs slabs(at::hasCUDA() ? kGpu : at::kCPU, 3 * PinnedSlabs::room_for(kBytes));
  std::vector<at::Tensor> copies;
  copies.reserve(7);
  for (int i = 0; i < 7; ++i)
    copies.push_back(slabs.copy_of(kernel_output({kBytes}, at::kByte).fill_(i)));
  for (int i = 0; i < 7; ++i) {
    EXPECT_TRUE(PinnedSlabs::holds(copies[i]) && copies[i].eq(i).all().item<bool>());
    EXPECT_EQ(copies[i].data_ptr<std::uint8_t>() - copies[i - i % 3].data_ptr<std::uint8_t>(),
              i % 3 * PinnedSlabs::room_for(kBytes));
  }
  EXPECT_FALSE(PinnedSlabs::holds(copies[0].clone()));
}

class SlowTransfer : public Transfer {
 public:
  SlowTransfer(std::int64_t bytes, bool slow)
      : host_(make_transfer(at::kCPU, bytes)), slow_(slow) {}
  [[nodiscard]] std::span<std::byte> buffer() const override { return host_->buffer(); }
  std::unique_ptr<Fence> mark_compute() override { return nullptr; }

  Delivery deliver(const at::Tensor& staged, std::int64_t offset) override {
    dawdle(slow_);
    return host_->deliver(staged, offset);
  }

 private:
  std::unique_ptr<Transfer> host_;
  bool slow_;
};

TEST(Placement, StreamedOutputEqualsResidentOutputBitForBit) {
  constexpr int kLayers = 24;
  const std::filesystem::path path = std::filesystem::temp_directory_path() /
                                     ("flyweight-" + std::to_string(std::random_device()()));
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto random = [&](at::IntArrayRef shape) { return at::randn(shape, generator).mul_(0.1); };
  const at::Tensor input = random({20, 100});
  for (const Format format : kKernelFormats) {
    std::map<std::string, LazyWeight::Pointer> stored;
    for (int i = 0; i < kLayers; ++i) {
      stored[std::to_string(i) + ".weight"] =
          std::make_shared<LazyWeight>(quantize(Weight(random({100, 100})), Quantization(format)));
    }
    save_weights(path, stored, {}, {});
    for (int variant = 0; variant < 4;
         ++variant) {  // as stored; with a LoRA; quantized too; merged too
      const WeightFile file(path);
      std::vector<ModelTensor> tensors;
      LiveWeights weights;
      for (const auto& [name, entry] : file.entries()) {
        const LazyWeight::Pointer base = file.lazy_weight(name);
        weights[name] =
            make_live(variant < 2 ? base : base->quantized(Quantization(Format::kInt8)));
        Edit edit;
        edit.patch = low_rank_patch(random({1, 100}), random({100, 1}), 1);
        edit.strength = std::make_shared<Strength>(0.5);
        if (variant > 0) weights[name]->add_edit(std::move(edit));
        tensors.push_back({name, "", LayerKind::kLinear, weights[name]});
      }
      if (variant == 3) merge_all(weights, std::nullopt);
      const auto run = [&](bool slow) {
        at::Tensor x = input;
        for (const auto& [name, weight] : weights) {
          const Recipe recipe = weight->recipe();
          dawdle(slow);
          x = linear(x, recipe);
        }
        return x;
      };
      const at::Tensor resident = run(false);
      const Inventory inventory = take_inventory(tensors);
      const Plan plan = make_plan(inventory.blocks, {{{"cpu"}}, 160'000, 0, {}});
      ASSERT_GT(std::ranges::count_if(plan.blocks, &PlacedBlock::streams), kLayers / 2);
      for (const bool slow_reads : {false, true}) {
        const Placement placement(tensors, inventory, plan, [&](at::Device, std::int64_t bytes) {
          return std::make_unique<SlowTransfer>(bytes, slow_reads);
        });
        for (int pass = 0; pass < 2; ++pass)
          ASSERT_TRUE(run(!slow_reads).equal(resident)) << traits(format).name << variant;
      }
    }
  }
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace flyweight::testing
