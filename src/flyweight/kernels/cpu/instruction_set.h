#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flyweight::kernels {

/// One compiled form of the CPU kernels.
struct InstructionSet {
  std::int64_t highway_target = 0;
  /// Trade a third of the int16 multiplications for additions. The results are the same bits.
  bool winograd = false;

  [[nodiscard]] std::string name() const;
};

/// Every form that this processor can run, the fastest first.
const std::vector<InstructionSet>& available_instruction_sets();

const InstructionSet& current_instruction_set();

/// Whether the processor has AMX, which torch uses for bf16 and these kernels do not.
bool has_bf16_matrix_unit();

/// Whether it multiplies bf16 itself, with AMX or with AVX-512.
bool has_bf16_dot_products();

/// Whether it has AVX-512 VNNI, with which oneDNN multiplies INT8 faster than these kernels do
/// int16.
bool has_int8_dot_products();

/// For tests and benchmarks. No kernel may be running.
void use_instruction_set(const InstructionSet& set);

}  // namespace flyweight::kernels
