#include "flyweight/memory/plan.h"

#include <c10/util/Exception.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <regex>

#include "flyweight/memory/size.h"
#include "flyweight/memory/split.h"

namespace flyweight {
namespace {

using Sizes = std::vector<std::int64_t>;

double fullest_share(const Sizes& blocks, const Sizes& capacities, std::int64_t first_load,
                     const std::vector<std::size_t>& devices) {
  Sizes loads(capacities.size());
  loads[0] = first_load;
  for (std::size_t i = 0; i < blocks.size(); ++i) loads.at(devices[i]) += blocks[i];
  double share = 0;
  for (std::size_t d = 0; d < loads.size(); ++d)
    share = std::max(share, static_cast<double>(loads[d]) / static_cast<double>(capacities[d]));
  return share;
}

double best_share(const Sizes& blocks, const Sizes& capacities, std::int64_t first_load,
                  std::vector<std::size_t> devices = {}) {
  if (devices.size() == blocks.size())
    return fullest_share(blocks, capacities, first_load, devices);
  double best = INFINITY;
  devices.push_back(devices.empty() ? 0 : devices.back());
  for (; devices.back() < capacities.size(); ++devices.back())
    best = std::min(best, best_share(blocks, capacities, first_load, devices));
  return best;
}

class Planning : public ::testing::Test {
 protected:
  std::int64_t uniform(std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(engine_);
  }

  static BlockSizes from_file(std::int64_t bytes, const std::string& component = "") {
    BlockSizes block{"block", component, true, ""};
    block.weight_bytes = block.host_bytes = bytes;
    block.staging_bytes = bytes / 4 + 1;
    return block;
  }

  /// FLUX.1's sizes, at one byte a weight.
  static std::vector<BlockSizes> flux() {
    std::vector<BlockSizes> blocks(19, from_file(339'800'000));
    blocks.resize(57, from_file(141'600'000));
    blocks.push_back(from_file(64'100'000));
    blocks.back().splits = false;
    return blocks;
  }

  static std::int64_t bytes_on(const Plan& plan, const std::string& device) {
    std::int64_t bytes = 0;
    for (const PlacedBlock& block : plan.blocks)
      bytes += block.device == device ? block.sizes.weight_bytes : 0;
    return bytes;
  }

 private:
  std::mt19937 engine_{1};
};

TEST_F(Planning, TheSplitEqualsABruteForceOptimum) {
  for (int trial = 0; trial < 400; ++trial) {
    Sizes blocks(uniform(0, 8));
    Sizes capacities(uniform(1, 4));
    for (std::int64_t& bytes : blocks) bytes = uniform(0, 1'000'000'000);
    for (std::int64_t& bytes : capacities) bytes = uniform(1, 8'000'000'000);
    const std::int64_t first_load = uniform(0, 1) * uniform(0, 2'000'000'000);
    const std::vector<std::size_t> devices = split_blocks(blocks, capacities, first_load);
    ASSERT_TRUE(std::ranges::is_sorted(devices));
    const double best = best_share(blocks, capacities, first_load);
    ASSERT_NEAR(fullest_share(blocks, capacities, first_load, devices), best, best * 1e-12);
  }
}

TEST_F(Planning, FluxSplitsAsWellAsItCan) {
  for (const auto& [count, peak] : {std::pair{2, 6.74e9}, {3, 4.59e9}, {4, 3.40e9}, {8, 1.70e9}}) {
    Budgets budgets{{}, parse_size("64GB"), {}, {}};
    for (int i = 0; i < count; ++i)
      budgets.devices.push_back({"cuda:" + std::to_string(i), parse_size("24GiB")});
    const Plan plan = make_plan(flux(), budgets);
    std::int64_t most = bytes_on(plan, "cuda:0") + 1'500'000'000;
    for (const DeviceBudget& device : budgets.devices)
      most = std::max(most, bytes_on(plan, device.name));
    EXPECT_NEAR(most, peak, 0.005e9) << count;
  }
}

TEST_F(Planning, UnequalDevicesGetUnequalShares) {
  const Plan plan = make_plan(
      flux(),
      {{{"cuda:0", parse_size("4GB")}, {"cuda:1", parse_size("12GB")}}, parse_size("8GB"), 0, 0});
  EXPECT_NEAR(static_cast<double>(bytes_on(plan, "cuda:1")) / bytes_on(plan, "cuda:0"), 3, 0.3);
}

TEST(DeviceBudgets, TakeOneSizeOrOneForEachGpuOrDevice) {
  const auto bytes = [](const Sizes& vram) {
    Sizes result;
    for (const DeviceBudget& budget : device_budgets({"cuda:0", "cpu", "cuda:1"}, vram))
      result.push_back(budget.bytes);
    return result;
  };
  EXPECT_EQ(bytes({}), (Sizes{0, 0, 0}));
  EXPECT_EQ(bytes({5}), (Sizes{5, 0, 5}));
  EXPECT_EQ(bytes({5, 7}), (Sizes{5, 0, 7}));
  EXPECT_EQ(bytes({5, 6, 7}), (Sizes{5, 6, 7}));
  EXPECT_THROW(bytes({5, 6, 7, 8}), c10::ValueError);
  EXPECT_THROW(device_budgets({"cpu"}, {5}), c10::ValueError);
}

TEST_F(Planning, ACpuBesideAGpuTakesOnlyTheOverflow) {
  const auto on_cpu = [](const char* vram) {
    return bytes_on(
        make_plan(flux(), {{{"cuda:0", parse_size(vram)}, {"cpu"}}, parse_size("32GB"), 0, {}}),
        "cpu");
  };
  EXPECT_EQ(on_cpu("24GB"), 0);
  EXPECT_NEAR(on_cpu("8GB"), 3.9e9, 0.2e9);
}

TEST_F(Planning, WhatStaysIsSpreadEvenlyOverAllThreeHomes) {
  const Plan plan = make_plan(std::vector(60, from_file(100'000'000)),
                              {{{"cuda:0", parse_size("2.1GB")}}, parse_size("2.1GB"), 0, {}});
  for (std::size_t first = 0; first < 60; first += 6) {
    for (const Home home : {Home::kDevice, Home::kHost, Home::kSource}) {
      EXPECT_NEAR(
          std::ranges::count(std::span(plan.blocks).subspan(first, 6), home, &PlacedBlock::home), 2,
          1);
    }
  }
}

TEST_F(Planning, IdleComponentsGiveWayInsteadOfStreaming) {
  const std::vector blocks{from_file(900, "text_encoder"), from_file(1000, "transformer")};
  const Plan tight = make_plan(blocks, {{{"cpu"}}, 1000, 0, {}});
  EXPECT_TRUE(tight.components_give_way);
  EXPECT_TRUE(std::ranges::none_of(tight.blocks, &PlacedBlock::streams));
  EXPECT_FALSE(make_plan(blocks, {{{"cpu"}}, 1900, 0, {}}).components_give_way);
}

TEST_F(Planning, EveryPlanFitsOrNamesTheSmallestBudgetThatWould) {
  int refusals = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<BlockSizes> blocks;
    for (std::int64_t count = uniform(1, 12); count > 0; --count) {
      BlockSizes block = from_file(uniform(0, 1000), uniform(0, 1) == 0 ? "a" : "b");
      block.fixed_bytes = uniform(0, 50);
      block.cpu_scratch_bytes = block.device_scratch_bytes = uniform(0, 200);
      if (uniform(0, 5) == 0) block.source_bytes = std::exchange(block.host_bytes, 0);
      blocks.push_back(block);
    }
    const bool on_gpu = uniform(0, 1) == 0;
    Budgets budgets{{on_gpu ? DeviceBudget{"cuda:0", uniform(1, 3000)} : DeviceBudget{"cpu"}},
                    on_gpu ? 40'000 : uniform(0, 3000),
                    {},
                    {}};
    std::int64_t& budget = on_gpu ? budgets.devices[0].bytes : budgets.ram_bytes;
    try {
      make_plan(blocks, budgets);
    } catch (const c10::ValueError& error) {
      ++refusals;
      std::smatch smallest;
      ASSERT_TRUE(std::regex_search(error.msg(), smallest, std::regex(R"(\((\d+) bytes\))")))
          << error.msg();
      budget = std::stoll(smallest[1]) - 1;
      EXPECT_THROW(make_plan(blocks, budgets), c10::ValueError);
      ++budget;
    }
    const Plan plan = make_plan(blocks, budgets);
    std::map<std::string, std::int64_t> kept;
    std::int64_t always = plan.memories[0].reserve_bytes + plan.memories[0].staging_bytes +
                          plan.memories[0].scratch_bytes;
    for (const PlacedBlock& block : plan.blocks) {
      always += block.sizes.fixed_bytes + (on_gpu ? 0 : block.sizes.source_bytes);
      if (block.streams()) {
        ASSERT_GE(plan.staging_bytes(block.device), block.sizes.staging_bytes);
      } else {
        kept[plan.components_give_way ? block.sizes.component : ""] +=
            on_gpu ? block.sizes.weight_bytes : block.sizes.host_bytes;
      }
    }
    for (const auto& [component, bytes] : kept) ASSERT_LE(always + bytes, budget);
  }
  EXPECT_GT(refusals, 30);
}

TEST(Size, AsPeopleTypeIt) {
  EXPECT_EQ(parse_size("6G"), 6LL << 30);
  EXPECT_EQ(parse_size(" 6 GiB "), 6LL << 30);
  EXPECT_EQ(parse_size("6GB"), 6'000'000'000);
  EXPECT_EQ(parse_size("1.5gb"), 1'500'000'000);
  EXPECT_EQ(parse_size("512M"), 512 << 20);
  EXPECT_EQ(parse_size("1000"), 1000);
  for (const char* wrong : {"", "GB", "-1G", "1,5GB", "6 gigs", "6GG", "1e400", "99999999999T"}) {
    EXPECT_THROW(parse_size(wrong), c10::ValueError) << wrong;
  }
}

}  // namespace
}  // namespace flyweight
