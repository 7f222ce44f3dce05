#include "flyweight/kernels/cpu/instruction_set.h"

#include <hwy/targets.h>

namespace flyweight::kernels {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
#if HWY_ARCH_X86
    if (target <= HWY_AVX3_DL) {
      // AMD cores have two 512-bit pipes that only add, beside the two that multiply. On Intel's,
      // additions would take the multiplications' place.
      const bool has_spare_adders = __builtin_cpu_is("amd") != 0;
      sets.push_back({target, has_spare_adders});
      sets.push_back({target, !has_spare_adders});
      continue;
    }
#endif
    sets.push_back({target, false});
  }
  return sets;
}

InstructionSet& selected() {
  static InstructionSet set = available_instruction_sets().front();
  return set;
}

}  // namespace

std::string InstructionSet::name() const {
  return std::string(hwy::TargetName(highway_target)) + (winograd ? "_Winograd" : "");
}

const std::vector<InstructionSet>& available_instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& current_instruction_set() { return selected(); }

bool has_bf16_matrix_unit() {
#if HWY_ARCH_X86
  return __builtin_cpu_supports("amx-bf16") != 0;
#else
  return false;
#endif
}

bool has_bf16_dot_products() {
#if HWY_ARCH_X86
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return true;
#endif
}

bool has_int8_dot_products() {
#if HWY_ARCH_X86
  return __builtin_cpu_supports("avx512vnni") != 0;
#else
  return false;
#endif
}

void use_instruction_set(const InstructionSet& set) {
  selected() = set;
  hwy::SetSupportedTargetsForTest(set.highway_target);
}

}  // namespace flyweight::kernels
