#pragma once

#include "flyweight/adapters/report.h"
#include "flyweight/io/naming/components.h"

namespace flyweight {

struct ParameterRows {
  std::string parameter;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
};

/// A patch and the model's tensors that, stacked, make the tensor that its trainer saw.
struct BoundPatch {
  Patch patch;
  std::vector<ParameterRows> pieces;
  bool transposed = false;
  /// The trainer's second dimension, if it is not the model's: control adapters widen a layer.
  std::optional<std::int64_t> width;
  double strength = 1;  ///< its own, on top of the adapter's
};

struct BoundAdapter {
  std::vector<BoundPatch> patches;
  /// Biases that the model lacks and the adapter needs, with their lengths. They start as zeros.
  std::map<std::string, std::int64_t> new_biases;
  AdapterReport report;
};

enum class Matching : std::uint8_t {
  kSurvey,  ///< only report
  kSome,    ///< throw if nothing matches
  kAll,     ///< throw if any tensor is skipped
};

/// Finds the layer of the model that each of the adapter's layers means. Changes nothing.
BoundAdapter bind_adapter(const Adapter& adapter, std::span<const ParameterInfo> parameters,
                          std::span<const Component> components, Matching matching);

}  // namespace flyweight
