#include <array>

#include "flyweight/io/naming/architecture.h"
#include "flyweight/io/text.h"

namespace flyweight {

std::string t5_name_from_gguf(const std::string& name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kInBlock{{
      {".attn_q.weight", "0.SelfAttention.q"},
      {".attn_k.weight", "0.SelfAttention.k"},
      {".attn_v.weight", "0.SelfAttention.v"},
      {".attn_o.weight", "0.SelfAttention.o"},
      {".attn_rel_b.weight", "0.SelfAttention.relative_attention_bias"},
      {".attn_norm.weight", "0.layer_norm"},
      {".ffn_gate.weight", "1.DenseReluDense.wi_0"},
      {".ffn_up.weight", "1.DenseReluDense.wi_1"},
      {".ffn_down.weight", "1.DenseReluDense.wo"},
      {".ffn_norm.weight", "1.layer_norm"},
  }};
  if (name == "token_embd.weight") return "shared.weight";
  if (name == "enc.output_norm.weight") return "encoder.final_layer_norm.weight";
  const std::optional<std::string> in_block = without_prefix(name, "enc.blk.");
  for (const auto& [ending, layer] : kInBlock) {
    if (const auto number = without_suffix(in_block.value_or(""), ending)) {
      return "encoder.block." + *number + ".layer." + std::string(layer) + ".weight";
    }
  }
  return name;
}

}  // namespace flyweight
