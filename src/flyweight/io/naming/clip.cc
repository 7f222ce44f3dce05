#include "flyweight/io/naming/architecture.h"

namespace flyweight {

/// SDXL's single files hold their second text encoder under OpenCLIP's names.
std::vector<Correspondence> clip_table(const LayerNames& layers) {
  std::vector<Correspondence> table{
      {"token_embedding", {"embeddings.token_embedding"}},
      {"positional_embedding", {"embeddings.position_embedding"}},
      {"ln_final", {"final_layer_norm"}},
  };
  const std::vector<Correspondence> block{
      {"attn.in_proj", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
      {"attn.out_proj", {"self_attn.out_proj"}},
      {"ln_1", {"layer_norm1"}},
      {"ln_2", {"layer_norm2"}},
      {"mlp.c_fc", {"mlp.fc1"}},
      {"mlp.c_proj", {"mlp.fc2"}},
  };
  add_blocks(table, layers, "transformer.resblocks.", "encoder.layers.", block);
  return table;
}

}  // namespace flyweight
