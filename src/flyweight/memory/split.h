#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace flyweight {

/// Deals blocks, in order and in contiguous runs, to devices, so that the fullest device is as
/// empty as it can be, measured as a share of its capacity. The first device starts with
/// `first_load`. Returns each block's device.
std::vector<std::size_t> split_blocks(std::span<const std::int64_t> block_bytes,
                                      std::span<const std::int64_t> capacities,
                                      std::int64_t first_load);

}  // namespace flyweight
