#include "flyweight/io/naming/architecture.h"

#include <algorithm>

namespace flyweight {
namespace {

/// Denoisers come first, since their files and adapters often hold text encoders too.
const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> rows{
      {"FLUX.1",
       "BFL",
       {"double_blocks_", "single_blocks_"},
       {"single_transformer_blocks_", "context_embedder", "\ntransformer_blocks_#_attn_"},
       flux_table,
       {"_blocks."}},
      {"SD or SDXL UNet",
       "SGM",
       {"input_blocks_", "output_blocks_", "middle_block_"},
       {"_attentions_#_transformer_blocks_", "_time_emb_proj"},
       unet_table,
       {".transformer_blocks."}},
      {"Wan",
       "original",
       {"\nblocks_#_cross_attn_", "\nblocks_#_self_attn_", "head_modulation"},
       {"condition_embedder_", "\nblocks_#_ffn_net_", "\nblocks_#_attn#_to_"},
       wan_table,
       {"blocks."}},
      {"T5",
       "",
       {},
       {"_SelfAttention_", "_DenseReluDense_"},
       nullptr,
       {".block."},
       {"decoder.", "lm_head.", "spiece_model"}},
      {"CLIP",
       "OpenCLIP",
       {"transformer_resblocks_"},
       {"encoder_layers_#_self_attn_q_proj", "encoder_layers_#_mlp_fc"},
       clip_table,
       {".layers.", ".resblocks."},
       {"text_projection", "vision_model.", "visual_projection."}},
      {"VAE", "original", {"coder_mid_block_#_"}, {"coder_mid_block_resnets_"}, vae_table},
  };
  return rows;
}

}  // namespace

std::string Recognition::describe() const {
  if (architecture == nullptr) return "an unknown architecture";
  std::string name(architecture->name);
  if (architecture->original_naming.empty()) return name;
  return name + " (" + std::string(diffusers_naming ? "diffusers" : architecture->original_naming) +
         " names)";
}

bool Recognition::is_sensitive(const std::string& name) const {
  return architecture != nullptr &&
         std::ranges::none_of(architecture->sturdy_parts, [&](std::string_view part) {
           return name.find(part) != std::string::npos;
         });
}

Recognition recognise_architecture(const LayerNames& layers) {
  std::string all;
  for (const std::string& layer : layers) {
    for (const char c : '\n' + flatten_name(layer)) {
      const bool is_digit = c >= '0' && c <= '9';
      if (!is_digit || all.back() != '#') all += is_digit ? '#' : c;
    }
  }
  const auto appears = [&](std::string_view sign) { return all.find(sign) != std::string::npos; };
  for (const Architecture& architecture : architectures()) {
    if (std::ranges::any_of(architecture.original_signs, appears)) return {&architecture, false};
    if (std::ranges::any_of(architecture.diffusers_signs, appears)) return {&architecture, true};
  }
  return {};
}

std::string flatten_name(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

std::string numbered(const std::string& list, int number) {
  return list + "." + std::to_string(number) + ".";
}

bool has_prefix(const LayerNames& layers, const std::string& prefix) {
  const auto name = layers.lower_bound(prefix);
  return name != layers.end() && name->starts_with(prefix);
}

std::vector<std::string> names_under(const LayerNames& layers, const std::string& prefix) {
  std::vector<std::string> names;
  for (auto name = layers.lower_bound(prefix); name != layers.end() && name->starts_with(prefix);
       ++name) {
    names.push_back(name->substr(prefix.size()));
  }
  return names;
}

void add_rows(std::vector<Correspondence>& table, const std::string& original_prefix,
              const std::string& diffusers_prefix, std::span<const Correspondence> rows) {
  for (Correspondence row : rows) {
    row.original.insert(0, original_prefix);
    for (std::string& name : row.diffusers) name.insert(0, diffusers_prefix);
    table.push_back(std::move(row));
  }
}

void add_blocks(std::vector<Correspondence>& table, const LayerNames& layers,
                const std::string& original_prefix, const std::string& diffusers_prefix,
                std::span<const Correspondence> rows) {
  std::set<std::string> numbers;  // each with its dot
  for (const std::string& prefix : {original_prefix, diffusers_prefix}) {
    for (const std::string& rest : names_under(layers, prefix)) {
      numbers.insert(rest.substr(0, rest.find('.') + 1));
    }
  }
  constexpr std::size_t kMostBlocks = 1000;  // a header's worth of them would take a gigabyte
  if (numbers.size() > kMostBlocks) return;
  for (const std::string& number : numbers) {
    add_rows(table, original_prefix + number, diffusers_prefix + number, rows);
  }
}

}  // namespace flyweight
