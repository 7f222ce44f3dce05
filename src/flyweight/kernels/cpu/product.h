#pragma once

#include <span>

#include "flyweight/kernels/matrix.h"

namespace flyweight::kernels {

/// output = Σ input * weightᵀ + bias, for inputs in the form that one kind of product prepares.
template <class Input>
struct SumOfProducts {
  struct Term {
    Input input;        ///< [tokens, width of this term]
    MatrixView weight;  ///< [out, width of this term]
  };

  std::span<const Term> terms;
  const float* bias = nullptr;  ///< [out], or null
  MutableMatrix output;         ///< [tokens, out]

  [[nodiscard]] std::int64_t total_width() const {
    std::int64_t width = 0;
    for (const Term& term : terms) width += term.weight.columns;
    return width;
  }
};

}  // namespace flyweight::kernels
