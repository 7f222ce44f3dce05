#pragma once

#include <cstdint>
#include <string_view>

namespace flyweight {

/// Bytes, as people type them. "6GB" is decimal; "6GiB" and "6G" are binary. Case does not matter.
std::int64_t parse_size(std::string_view text);

/// How much more memory this process can have: what the system has available, within the limits
/// of its control groups.
std::int64_t available_ram_bytes();

/// How much memory this process has now.
std::int64_t resident_bytes();

}  // namespace flyweight
