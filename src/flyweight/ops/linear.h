#pragma once

#include "flyweight/adapters/recipe.h"
#include "flyweight/ops/linear_input.h"

namespace flyweight {

/// input [..., in] times the effective weight [out, in], transposed, plus `bias` if it is defined.
/// The result has the input's type and device, whatever the weight's and the bias's are.
at::Tensor linear(const LinearInput& input, const Recipe& weight, const at::Tensor& bias = {});

/// The gradient of `linear` with respect to its input, for `gradient` [..., out].
at::Tensor linear_input_gradient(const at::Tensor& gradient, const Recipe& weight);

/// How `linear` multiplies, and why in no faster way.
struct LinearPath {
  enum class Kind : std::uint8_t {
    kEightBit,   ///< on the codes, with the input rounded to 8 bits
    kCpuKernel,  ///< on the codes, in int16 or f32
    kDecoded,    ///< torch's product, in the input's type
  };

  Kind kind;
  std::string_view not_eight_bit = {};   ///< empty unless a fast product was asked for
  std::string_view not_cpu_kernel = {};  ///< empty unless this is the CPU

  [[nodiscard]] std::string text() const;
};

/// Looks only at the weight's outline, and takes it to be on `device`.
LinearPath choose_path(const Recipe& weight, at::ScalarType input_type, std::int64_t tokens,
                       at::Device device);

// Two of the paths, whatever `choose_path` would say.
at::Tensor linear_in_eight_bits(const LinearInput& input, const Recipe& weight,
                                const at::Tensor& bias = {});
at::Tensor linear_with_aten(const at::Tensor& input, const Recipe& weight,
                            const at::Tensor& bias = {});

}  // namespace flyweight
