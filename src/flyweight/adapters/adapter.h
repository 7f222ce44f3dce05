#pragma once

#include <filesystem>
#include <functional>

#include "flyweight/adapters/algebra.h"
#include "flyweight/adapters/dialect.h"
#include "flyweight/io/naming/architecture.h"
#include "flyweight/io/progress.h"

namespace flyweight {

/// Keys by the reason for which they were skipped.
using SkippedKeys = std::map<std::string, std::vector<std::string>>;

/// One layer's patches, before any model is known.
struct AdapterLayer {
  LayerName name;
  std::vector<std::string> keys;
  std::string shapes;  ///< of its tensors, for messages
  std::vector<Patch> weight_patches;
  std::vector<Patch> bias_patches;
  bool transposed = false;
  std::optional<std::int64_t> new_width;  ///< it asks for this many input channels
  double strength = 1;                    ///< its own, on top of the adapter's
  /// It acts on this first row and this many rows only.
  std::optional<std::pair<std::int64_t, std::int64_t>> rows;
};

/// An adapter as it was read: every key is in one of `layers` or in `skipped`.
struct Adapter {
  std::string origin;  ///< for messages
  std::vector<AdapterLayer> layers;
  SkippedKeys skipped;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  [[nodiscard]] Recognition architecture() const;
};

struct AdapterUse {
  std::filesystem::path path;
  double strength = 1;
};

struct ReadOptions {
  /// Renames each key before it is read; nullopt leaves the tensor out.
  std::function<std::optional<std::string>(const std::string&)> convert_key;
  Progress progress;
  /// Read only the small tensors that decide scales. The patches can be matched but not applied.
  bool shapes_only = false;
};

/// `path` is a safetensors file or a PEFT folder.
Adapter read_adapter(const std::filesystem::path& path, const ReadOptions& options = {});

/// Each map holds at most one set of patches for a layer; they apply in order. Tensors are copied.
Adapter read_adapter(const std::vector<std::map<std::string, at::Tensor>>& tensor_sets,
                     const ReadOptions& options = {});

/// Whether these are the names of an adapter's tensors, not of a checkpoint's.
bool names_an_adapter(const std::vector<std::string>& keys);

}  // namespace flyweight
