#pragma once

#include "flyweight/io/file_header.h"

#include <filesystem>

namespace flyweight {

/// `pixels` is uint8 [height, width, 3], and `texts` is UTF-8 under Latin-1 keys. `path` changes
/// only if all of it is written.
void write_png(const std::filesystem::path& path, const at::Tensor& pixels,
               const Metadata& texts = {});

}  // namespace flyweight
