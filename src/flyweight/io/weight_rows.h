// Cutting and joining weights that lie in files, without decoding them.
#pragma once

#include <span>

#include "flyweight/io/lazy_weight.h"

namespace flyweight {

// Each takes weights as WeightFile gives them, and gives one that can be streamed from its file.
// What cannot be done on the codes is done now, in f32.

LazyWeight::Pointer cut_rows(const LazyWeight::Pointer& weight, std::int64_t first_row,
                             std::int64_t rows);

/// The parts have rows of one shape.
LazyWeight::Pointer stack_rows(std::span<const LazyWeight::Pointer> parts);

/// `shape` has as many values as the weight.
LazyWeight::Pointer reshaped(const LazyWeight::Pointer& weight, at::IntArrayRef shape);

}  // namespace flyweight
