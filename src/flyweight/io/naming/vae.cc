// The autoencoder of FLUX and Stable Diffusion. Its original naming counts decoder levels
// backwards.

#include "flyweight/io/naming/architecture.h"

namespace flyweight {
namespace {

constexpr int kMostLevels = 16;
constexpr int kMostResnets = 8;

void add_resnet(std::vector<Correspondence>& table, const std::string& original,
                const std::string& diffusers) {
  static const std::vector<Correspondence> rows{
      {"norm1", {"norm1"}},
      {"conv1", {"conv1"}},
      {"norm2", {"norm2"}},
      {"conv2", {"conv2"}},
      {"nin_shortcut", {"conv_shortcut"}},
  };
  add_rows(table, original, diffusers, rows);
}

/// `way` is "down" or "up".
void add_half(std::vector<Correspondence>& table, const LayerNames& layers, const std::string& half,
              const std::string& way) {
  static const std::vector<Correspondence> attention{
      {"norm", {"group_norm"}},   {"q", {"to_q"}}, {"k", {"to_k"}}, {"v", {"to_v"}},
      {"proj_out", {"to_out.0"}},
  };
  table.push_back({half + "norm_out", {half + "conv_norm_out"}});
  add_resnet(table, half + "mid.block_1.", half + "mid_block.resnets.0.");
  add_resnet(table, half + "mid.block_2.", half + "mid_block.resnets.1.");
  add_rows(table, half + "mid.attn_1.", half + "mid_block.attentions.0.", attention);

  const std::string original_list = half + way;
  const std::string diffusers_list = half + way + "_blocks";
  int levels = 0;
  while (levels < kMostLevels && (has_prefix(layers, numbered(original_list, levels)) ||
                                  has_prefix(layers, numbered(diffusers_list, levels)))) {
    ++levels;
  }
  for (int level = 0; level < levels; ++level) {
    const std::string original = numbered(original_list, way == "up" ? levels - 1 - level : level);
    const std::string diffusers = numbered(diffusers_list, level);
    for (int j = 0; j < kMostResnets; ++j) {
      add_resnet(table, numbered(original + "block", j), numbered(diffusers + "resnets", j));
    }
    table.push_back({original + way + "sample.conv", {diffusers + way + "samplers.0.conv"}});
  }
}

}  // namespace

std::vector<Correspondence> vae_table(const LayerNames& layers) {
  std::vector<Correspondence> table;
  add_half(table, layers, "encoder.", "down");
  add_half(table, layers, "decoder.", "up");
  return table;
}

}  // namespace flyweight
