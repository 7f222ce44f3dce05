// Cast on use: layers other than linear ones get their weight in the input's type and place.
#pragma once

#include "flyweight/adapters/recipe.h"

namespace flyweight {

/// The effective weight for one use. Read-only: it is the storage itself if that will do.
at::Tensor cast_for_use(const Recipe& weight, at::ScalarType type, at::Device device);

/// Rows of a table [entries, width] for `indices` of any shape. Only those rows are decoded.
at::Tensor embedding(const at::Tensor& indices, const Recipe& table, at::ScalarType type);

/// Throws if the weight was never loaded and a real result is wanted.
void require_values(const Recipe& weight, at::Device device);

}  // namespace flyweight
