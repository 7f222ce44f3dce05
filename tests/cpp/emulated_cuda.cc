#include "emulated_cuda.h"

#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <deque>
#include <thread>

#include "flyweight/kernels/cuda/programs.h"

namespace flyweight::testing {
namespace {

using namespace kernels::cuda;

struct Block {
  explicit Block(int team_threads) : group_threads(std::min(team_threads, kWarpThreads)) {
    for (int i = 0; i < kBlockThreads / group_threads; ++i) groups.emplace_back(group_threads);
  }

  int group_threads;
  std::deque<std::barrier<>> groups;
  std::barrier<> whole{kBlockThreads};
  std::array<std::array<float, kBlockThreads>, 2> offered = {};  // in turns, which saves a barrier
  std::array<float, kBlockThreads / kWarpThreads> shared = {};
};

struct HostThread {
  Block* all;
  int block_index, thread_index;
  int* exchanges;

  [[nodiscard]] int block() const { return block_index; }
  [[nodiscard]] int index() const { return thread_index; }
  [[nodiscard]] float* shared() const { return all->shared.data(); }

  void meet(int width) const {
    (width > kWarpThreads ? all->whole : all->groups[thread_index / width]).arrive_and_wait();
  }

  [[nodiscard]] float exchange(float value, int distance, int width) const {
    // On a device, reading a thread outside the mask is undefined.
    const int other = thread_index ^ distance;
    EXPECT_TRUE(distance < kWarpThreads &&
                (warp_mask(thread_index, width) >> other % kWarpThreads & 1) != 0);
    auto& offered = all->offered[++*exchanges % 2];
    offered[thread_index] = value;
    meet(width);
    return offered[other];
  }
};

}  // namespace

void emulate(const Job& job) {
  with_kernel(job, [](const auto& known, Geometry geometry) {
    Block block(geometry.team_threads);
    std::vector<std::jthread> threads;
    threads.reserve(kBlockThreads);
    for (int index = 0; index < kBlockThreads; ++index) {
      threads.emplace_back([&, index] {
        int exchanges = 0;
        for (int b = 0; b < geometry.blocks(); ++b) {
          run_thread(HostThread{&block, b, index, &exchanges}, known, geometry);
        }
      });
    }
  });
}

}  // namespace flyweight::testing
