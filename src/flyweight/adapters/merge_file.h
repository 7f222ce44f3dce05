#pragma once

#include "flyweight/adapters/merge.h"

namespace flyweight {

struct FileMergeOptions {
  std::optional<Format> format;  ///< each tensor's own if not given
  std::optional<Rounding> rounding;
  Matching matching = Matching::kSome;
  /// Called for each adapter, before anything is written.
  std::function<void(const AdapterUse&, const AdapterReport&)> on_report;
  Progress progress;  ///< in values
};

/// Writes `base` with the adapters merged in, one tensor at a time, under the same names and with
/// the same metadata. `output` changes only if all of it succeeds.
MergeQuality merge_file(const std::filesystem::path& base, std::span<const AdapterUse> adapters,
                        const std::filesystem::path& output, const FileMergeOptions& options = {});

}  // namespace flyweight
