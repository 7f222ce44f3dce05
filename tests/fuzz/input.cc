#include "input.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "flyweight/io/file_component.h"
#include "flyweight/io/file_parameters.h"
#include "flyweight/io/weight_rows.h"
#include "flyweight/kernels/cpu/instruction_set.h"

namespace flyweight::fuzzing {
namespace {

/// Tensors that are cut from others or joined from them, in both namings.
constexpr std::array kFusedNames{"double_blocks.0.img_attn.qkv.weight",
                                 "double_blocks.0.img_attn.qkv.bias",
                                 "transformer_blocks.0.attn.to_k.weight",
                                 "transformer_blocks.0.attn.to_k.bias",
                                 "norm_out.linear.weight",
                                 "encoder.layers.0.self_attn.v_proj.weight",
                                 "text_projection.weight"};

/// From a copy on the heap: the sanitizer cannot see where a tensor ends within a mapping.
void decode(const LazyWeight& lazy) {
  const Weight weight = lazy.file() ? lazy.made_from(lazy.file()->read()) : lazy.values();
  TORCH_INTERNAL_ASSERT(weight.decode(at::kFloat).sizes() == lazy.form().shape());
}

}  // namespace

void with_file(std::span<const std::uint8_t> bytes,
               const std::function<void(const std::filesystem::path&)>& read) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, std::ssize(bytes)) != 0 ||
      pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    std::abort();
  }
  static const auto instruction_sets = kernels::available_instruction_sets();
  kernels::use_instruction_set(instruction_sets[bytes.size() % instruction_sets.size()]);
  try {
    read("/proc/self/fd/" + std::to_string(descriptor));
  } catch (const c10::ValueError&) {  // NOLINT(bugprone-empty-catch)
  }
}

void read_checkpoint(const std::filesystem::path& path) {
  const auto file = std::make_shared<const WeightFile>(path);
  plan_storage(*file, parameters_of(*file), {Format::kInt8Convrot});
  for (const auto& [name, entry] : file->entries()) {
    if (!entry.form) continue;
    const LazyWeight::Pointer weight = file->lazy_weight(name);
    decode(*weight);
    const std::int64_t rows = row_count(entry.form->shape());
    if (rows > 1) decode(*cut_rows(weight, rows / 2, rows - rows / 2));
  }
  for (const auto& component : possible_components(file)) {
    for (const char* name : kFusedNames) {
      if (const auto source = component->find(name)) {
        decode(*component->weight(*source, source->shape));
      }
    }
  }
}

}  // namespace flyweight::fuzzing
