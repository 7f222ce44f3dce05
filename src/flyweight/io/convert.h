#pragma once

#include "flyweight/io/file_parameters.h"
#include "flyweight/io/progress.h"

namespace flyweight {

struct ConvertedTensor {
  std::string name;
  Format from, to;
  std::int64_t bytes = 0;  ///< as written
  double error = 0;        ///< relative L2
};

/// Writes a checkpoint in ComfyUI's layout and another format, a few megabytes at a time. `output`
/// changes only if all of it succeeds. Progress is in values.
std::vector<ConvertedTensor> convert_file(const WeightFile& file,
                                          const std::filesystem::path& output,
                                          const StorageRequest& request,
                                          const Progress& progress = {});

}  // namespace flyweight
