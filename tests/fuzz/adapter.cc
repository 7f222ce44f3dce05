#include "flyweight/adapters/binding.h"
#include "input.h"

namespace flyweight::fuzzing {
namespace {

/// The layers that the seeds adapt.
const std::vector<ParameterInfo> kModel{
    {"double_blocks.0.img_attn.qkv.weight", {12, 4}, LayerKind::kLinear},
    {"double_blocks.0.img_attn.qkv.bias", {12}},
    {"img_in.weight", {4, 4}, LayerKind::kLinear},
    {"linear.weight", {4, 4}, LayerKind::kLinear},
    {"linear.bias", {4}},
    {"conv.weight", {4, 4, 3, 3}, LayerKind::kConvolution},
    {"table.weight", {4, 4}, LayerKind::kEmbedding},
};

void read_and_match(const std::filesystem::path& path) {
  const std::array<Component, 1> components{};
  for (const bool shapes_only : {true, false}) {
    ReadOptions options;
    options.shapes_only = shapes_only;
    const Adapter adapter = read_adapter(path, options);
    static_cast<void>(adapter.architecture().describe());
    static_cast<void>(bind_adapter(adapter, kModel, components, Matching::kSurvey).report.text());
  }
}

}  // namespace
}  // namespace flyweight::fuzzing

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  flyweight::fuzzing::with_file({data, size}, flyweight::fuzzing::read_and_match);
  return 0;
}
