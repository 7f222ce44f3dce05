// SGM numbers a UNet's blocks straight through; diffusers numbers them by level.

#include "flyweight/io/naming/architecture.h"

namespace flyweight {
namespace {

constexpr int kMostLevels = 8;
constexpr int kMostResnets = 8;

int resnets_per_level(const LayerNames& layers) {
  for (int count = 1; count < kMostResnets; ++count) {
    const bool last_in_sgm = has_prefix(layers, numbered("input_blocks", count)) &&
                             (layers.contains(numbered("input_blocks", count + 1) + "0.op") ||
                              !has_prefix(layers, numbered("input_blocks", count + 1)));
    const bool last_in_diffusers =
        has_prefix(layers, numbered("down_blocks.0.resnets", count - 1)) &&
        !has_prefix(layers, numbered("down_blocks.0.resnets", count));
    if (last_in_sgm || last_in_diffusers) return count;
  }
  return 2;
}

void add_resnet(std::vector<Correspondence>& table, const std::string& sgm,
                const std::string& diffusers) {
  static const std::vector<Correspondence> rows{
      {"in_layers.0", {"norm1"}},          {"in_layers.2", {"conv1"}},
      {"emb_layers.1", {"time_emb_proj"}}, {"out_layers.0", {"norm2"}},
      {"out_layers.3", {"conv2"}},         {"skip_connection", {"conv_shortcut"}},
  };
  add_rows(table, sgm, diffusers, rows);
}

/// Paths inside an attention block are the same in both namings. Returns whether there is one.
bool add_attention(std::vector<Correspondence>& table, const LayerNames& layers,
                   const std::string& sgm, const std::string& diffusers) {
  const std::size_t before = table.size();
  for (const std::string& prefix : {sgm, diffusers}) {
    for (const std::string& path : names_under(layers, prefix)) {
      if (path != "conv") table.push_back({sgm + path, {diffusers + path}});  // not an upsampler
    }
  }
  return table.size() > before;
}

}  // namespace

std::vector<Correspondence> unet_table(const LayerNames& layers) {
  std::vector<Correspondence> table{
      {"input_blocks.0.0", {"conv_in"}},
      {"out.0", {"conv_norm_out"}},
      {"out.2", {"conv_out"}},
      {"time_embed.0", {"time_embedding.linear_1"}},
      {"time_embed.2", {"time_embedding.linear_2"}},
      {"label_emb.0.0", {"add_embedding.linear_1"}},
      {"label_emb.0.2", {"add_embedding.linear_2"}},
  };
  add_resnet(table, "middle_block.0.", "mid_block.resnets.0.");
  add_attention(table, layers, "middle_block.1.", "mid_block.attentions.0.");
  add_resnet(table, "middle_block.2.", "mid_block.resnets.1.");

  const int resnets = resnets_per_level(layers);
  for (int level = 0; level < kMostLevels; ++level) {
    const int first = (resnets + 1) * level;
    const std::string down = numbered("down_blocks", level);
    for (int j = 0; j < resnets; ++j) {
      const std::string sgm = numbered("input_blocks", first + j + 1);
      add_resnet(table, sgm + "0.", numbered(down + "resnets", j));
      add_attention(table, layers, sgm + "1.", numbered(down + "attentions", j));
    }
    table.push_back(
        {numbered("input_blocks", first + resnets + 1) + "0.op", {down + "downsamplers.0.conv"}});

    const std::string up = numbered("up_blocks", level);
    bool has_attention = false;
    for (int j = 0; j <= resnets; ++j) {
      const std::string sgm = numbered("output_blocks", first + j);
      add_resnet(table, sgm + "0.", numbered(up + "resnets", j));
      has_attention = add_attention(table, layers, sgm + "1.", numbered(up + "attentions", j));
    }
    table.push_back(
        {numbered("output_blocks", first + resnets) + (has_attention ? "2.conv" : "1.conv"),
         {up + "upsamplers.0.conv"}});
  }
  return table;
}

}  // namespace flyweight
