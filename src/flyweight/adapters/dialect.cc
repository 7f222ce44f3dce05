#include "flyweight/adapters/dialect.h"

#include <algorithm>
#include <array>

#include "flyweight/adapters/algebra.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

struct Prefix {
  std::string_view text;
  std::string_view component;
  std::string_view dialect;
};

/// Where one prefix starts with another, the longer comes first.
constexpr std::array<Prefix, 29> kPrefixes{{
    {"model.diffusion_model.", "transformer", "ComfyUI"},
    {"diffusion_model.", "transformer", "ComfyUI"},
    {"transformer.", "transformer", "diffusers"},
    {"transformer_2.", "transformer_2", "diffusers"},
    {"unet.", "transformer", "diffusers"},
    {"lora_unet__", "transformer", "Wan Fun"},
    {"lora_unet_", "transformer", "kohya"},
    {"lora_transformer_", "transformer", "OneTrainer"},
    {"lycoris_", "", "LyCORIS"},
    {"base_model.model.", "", "PEFT"},
    {"lora_te_", "text_encoder", "kohya"},
    {"lora_te1_", "text_encoder", "kohya"},
    {"lora_te2_", "text_encoder_2", "kohya"},
    {"lora_te3_", "text_encoder_3", "kohya"},
    {"text_encoder.", "text_encoder", "diffusers"},
    {"text_encoder_2.", "text_encoder_2", "diffusers"},
    {"text_encoder_3.", "text_encoder_3", "diffusers"},
    {"te.", "text_encoder", "ai-toolkit"},
    {"te1.", "text_encoder", "ai-toolkit"},
    {"te2.", "text_encoder_2", "ai-toolkit"},
    {"te3.", "text_encoder_3", "ai-toolkit"},
    {"text_encoders.clip_l.transformer.", "text_encoder", "ComfyUI"},
    {"text_encoders.clip_g.transformer.", "text_encoder_2", "ComfyUI"},
    {"text_encoders.t5xxl.transformer.", "text_encoder_3", "ComfyUI"},
    {"text_encoders.umt5xxl.transformer.", "text_encoder", "ComfyUI"},
    {"_orig_mod.", "", "saved from torch.compile"},
    {"module.", "", "saved from distributed training"},
    {"vae.", "vae", "diffusers"},
    {"lora_vae_", "vae", "kohya"},
}};

/// XLabs and old diffusers name attention processors, not layers. The first match wins.
constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kProcessorLayers{{
    {".processor.qkv_lora1", ".img_attn.qkv"},
    {".processor.qkv_lora2", ".txt_attn.qkv"},
    {".processor.proj_lora1", ".img_attn.proj"},
    {".processor.proj_lora2", ".txt_attn.proj"},
    {".processor.qkv", ".linear1_qkv"},
    {".processor.proj", ".linear2"},
    {".processor.to_q", ".to_q"},
    {".processor.to_k", ".to_k"},
    {".processor.to_v", ".to_v"},
    {".processor.to_out", ".to_out.0"},
    {".base_layer", ""},
}};

/// Keys that name a parameter, as the same keys for its layer.
constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kParameterKeys{{
    {".diff_m", ".modulation.diff"},
    {".weight.diff", ".diff"},
    {"norm.scale.diff", "norm.diff"},
    {".bias.diff", ".diff_b"},
    {".weight.set_weight", ".set_weight"},
    {"norm.scale.set_weight", "norm.set_weight"},
    {".bias.set_weight", ".set_bias"},
}};

std::string with_ending_replaced(const std::string& text, const auto& table) {
  for (const auto& [ending, replacement] : table) {
    if (const auto stem = without_suffix(text, ending)) return *stem + std::string(replacement);
  }
  return text;
}

/// PEFT's state dicts have the adapter's name in their keys: `.lora_A.default.weight`.
std::string without_adapter_name(std::string key) {
  for (const std::string_view holder : {".lora_A.", ".lora_B.", ".lora_embedding_A.",
                                        ".lora_embedding_B.", ".lora_magnitude_vector."}) {
    const std::size_t found = key.rfind(holder);
    if (found == std::string::npos) continue;
    const std::size_t start = found + holder.size();
    const std::string name = key.substr(start, key.find('.', start) - start);
    if (!name.starts_with("weight") && name != "bias") key.erase(start - 1, name.size() + 1);
  }
  return key;
}

/// The longest first.
const std::vector<Algebra::Spelling>& all_spellings() {
  static const std::vector<Algebra::Spelling> all = [] {
    std::vector<Algebra::Spelling> spellings{
        {".alpha", "alpha"},
        {".reshape_weight", "new_shape"},
        {".patch_strength", "patch_strength"},
        {".patch_rows", "patch_rows"},
        // No algebra takes these, so a layer that needs them is skipped whole.
        {".lora_E", "AdaLoRA"},
        {".lora_A.weight_scale", "down_scale"},
        {".lora_B.weight_scale", "up_scale"}};
    for (const Algebra* algebra : algebras()) {
      std::ranges::copy(algebra->spellings(), std::back_inserter(spellings));
    }
    std::ranges::stable_sort(spellings, std::greater(),
                             [](const Algebra::Spelling& s) { return s.suffix.size(); });
    return spellings;
  }();
  return all;
}

}  // namespace

std::optional<KeyParts> split_key(std::string key) {
  // The dot lets the keys of a model that is itself one layer be a suffix alone.
  key = with_ending_replaced(without_adapter_name('.' + key), kParameterKeys);
  for (const auto& [suffix, role] : all_spellings()) {
    if (const auto layer = without_suffix(key, suffix)) {
      const std::string name = with_ending_replaced(*layer, kProcessorLayers);
      return KeyParts{name.empty() ? name : name.substr(1), std::string(role)};
    }
  }
  return std::nullopt;
}

LayerName parse_layer_name(const std::string& layer) {
  constexpr std::size_t kMostPrefixes = 4;
  LayerName name{"", "", "no prefix", {layer}};
  while (name.candidates.size() <= kMostPrefixes) {
    const std::string rest = name.candidates.back();
    const auto* prefix =
        std::ranges::find_if(kPrefixes, [&](const Prefix& p) { return rest.starts_with(p.text); });
    if (prefix == kPrefixes.end()) break;
    if (name.prefix.empty()) {
      name.prefix = prefix->text;
      name.dialect = prefix->dialect;
    }
    if (name.component.empty()) name.component = prefix->component;
    name.candidates.push_back(rest.substr(prefix->text.size()));
  }
  return name;
}

}  // namespace flyweight
