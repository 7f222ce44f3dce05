#pragma once

#include <cstdint>
#include <functional>

namespace flyweight {

/// Called as long work advances. It may throw to stop the work.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

}  // namespace flyweight
