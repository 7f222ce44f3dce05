// Products of 8-bit weights with inputs rounded to 8 bits, on tensor cores or their CPU kin.
#pragma once

#include "flyweight/ops/linear_input.h"

namespace flyweight {

/// What decides whether a device can multiply in 8 bits.
struct DeviceFacts {
  at::DeviceType type = at::kCPU;
  int cuda_capability = 0;     ///< zero if our kernels do not run on it
  bool has_fast_int8 = false;  ///< of a CPU

  static DeviceFacts of(at::Device device);
};

/// Why this product cannot be made in 8 bits, or would gain nothing; nullopt when it can. Only the
/// weight's outline is looked at. The CPU's ATen calls check none of the rules of CUDA's.
std::optional<std::string_view> fast_product_obstacle(const Weight& weight,
                                                      at::ScalarType input_type,
                                                      std::int64_t tokens,
                                                      const DeviceFacts& device);

TokenFormat token_format_for(const Weight& weight);

/// Fills `output` [tokens, out] with input * weightᵀ + bias + addend, of which the last two may be
/// undefined. All are on one device. Nothing waits for it.
void fast_product(const RoundedInput& input, const Weight& weight, const at::Tensor& bias,
                  const at::Tensor& addend, const at::Tensor& output);

}  // namespace flyweight
