#include "flyweight/memory/split.h"

#include <numeric>

namespace flyweight {
namespace {

/// Fills each device up to `share` of its capacity. Stops short if the devices run out.
std::vector<std::size_t> fill(std::span<const std::int64_t> block_bytes,
                              std::span<const std::int64_t> capacities, std::int64_t load,
                              double share) {
  std::vector<std::size_t> devices;
  std::size_t device = 0;
  for (const std::int64_t bytes : block_bytes) {
    while (static_cast<double>(load + bytes) > share * static_cast<double>(capacities[device])) {
      if (++device == capacities.size()) return devices;
      load = 0;
    }
    load += bytes;
    devices.push_back(device);
  }
  return devices;
}

}  // namespace

std::vector<std::size_t> split_blocks(std::span<const std::int64_t> block_bytes,
                                      std::span<const std::int64_t> capacities,
                                      std::int64_t first_load) {
  // Filling greedily succeeds for every share from the best one up, so bisection finds it.
  double too_little = 0;
  double enough =
      static_cast<double>(std::reduce(block_bytes.begin(), block_bytes.end(), first_load + 1));
  for (int step = 0; step < 200; ++step) {
    const double share = std::midpoint(too_little, enough);
    (fill(block_bytes, capacities, first_load, share).size() == block_bytes.size() ? enough
                                                                                   : too_little) =
        share;
  }
  std::vector<std::size_t> devices = fill(block_bytes, capacities, first_load, enough);
  devices.resize(block_bytes.size());  // short only if no device has any capacity
  return devices;
}

}  // namespace flyweight
