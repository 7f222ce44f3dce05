#include "flyweight/io/naming/architecture.h"

namespace flyweight {

std::vector<Correspondence> wan_table(const LayerNames& layers) {
  std::vector<Correspondence> table{
      {"text_embedding.0", {"condition_embedder.text_embedder.linear_1"}},
      {"text_embedding.2", {"condition_embedder.text_embedder.linear_2"}},
      {"time_embedding.0", {"condition_embedder.time_embedder.linear_1"}},
      {"time_embedding.2", {"condition_embedder.time_embedder.linear_2"}},
      {"time_projection.1", {"condition_embedder.time_proj"}},
      {"img_emb.proj.0", {"condition_embedder.image_embedder.norm1"}},
      {"img_emb.proj.1", {"condition_embedder.image_embedder.ff.net.0.proj"}},
      {"img_emb.proj.3", {"condition_embedder.image_embedder.ff.net.2"}},
      {"img_emb.proj.4", {"condition_embedder.image_embedder.norm2"}},
      {"img_emb.emb_pos", {"condition_embedder.image_embedder.pos_embed"}},
      {"head.head", {"proj_out"}},
      {"head.modulation", {"scale_shift_table"}},
  };
  const std::vector<Correspondence> attention{
      {"q", {"to_q"}},           {"k", {"to_k"}},           {"v", {"to_v"}},
      {"o", {"to_out.0"}},       {"norm_q", {"norm_q"}},    {"norm_k", {"norm_k"}},
      {"k_img", {"add_k_proj"}}, {"v_img", {"add_v_proj"}}, {"norm_k_img", {"norm_added_k"}},
  };
  std::vector<Correspondence> block{
      {"ffn.0", {"ffn.net.0.proj"}},
      {"ffn.2", {"ffn.net.2"}},
      {"norm3", {"norm2"}},
      {"modulation", {"scale_shift_table"}},
  };
  add_rows(block, "self_attn.", "attn1.", attention);
  add_rows(block, "cross_attn.", "attn2.", attention);
  add_blocks(table, layers, "blocks.", "blocks.", block);
  return table;
}

}  // namespace flyweight
