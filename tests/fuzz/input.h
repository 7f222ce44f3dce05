#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>

namespace flyweight::fuzzing {

/// Calls `read` with a file of these bytes. It may refuse the file with a ValueError; any other
/// exception is a finding, since a user would get no sentence that names the file.
void with_file(std::span<const std::uint8_t> bytes,
               const std::function<void(const std::filesystem::path&)>& read);

/// Does what loading and converting do: finds the models, plans their storage, and decodes.
void read_checkpoint(const std::filesystem::path& path);

}  // namespace flyweight::fuzzing
