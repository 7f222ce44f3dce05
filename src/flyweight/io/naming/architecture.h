// One table per architecture says how its original naming and diffusers' correspond.
#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace flyweight {

/// One layer, or one bare parameter, under both namings.
struct Correspondence {
  std::string original;
  /// Several if the original is their rows stacked in this order. All but the last are square.
  std::vector<std::string> diffusers;
  bool swapped_halves = false;  ///< the two halves of the rows trade places
};

using LayerNames = std::set<std::string>;

struct Architecture {
  std::string_view name;
  std::string_view original_naming;
  /// Parts of layer names that only this architecture has. Dots are underscores, `#` is any number,
  /// and a line break is the start of a name.
  std::vector<std::string_view> original_signs;
  std::vector<std::string_view> diffusers_signs;
  /// The table for a model with these layers, in either naming. It may list layers beyond them.
  std::vector<Correspondence> (*table)(const LayerNames& layers);
  /// Parts of the names of the layers that bear 8 bits well. The others embed or give the output.
  std::vector<std::string_view> sturdy_parts = {};
  /// How the names of tensors start that files may have and that a diffusion model never uses.
  std::vector<std::string_view> optional_parts = {};
};

struct Recognition {
  const Architecture* architecture = nullptr;  ///< null if unknown
  bool diffusers_naming = false;

  /// "FLUX.1 (BFL names)".
  [[nodiscard]] std::string describe() const;

  /// Whether a file is better off with this layer left precise.
  [[nodiscard]] bool is_sensitive(const std::string& name) const;
};

/// Names may be dotted or flattened.
Recognition recognise_architecture(const LayerNames& layers);

/// Dots become underscores, as in kohya's files.
std::string flatten_name(std::string name);

/// Appends `rows` under a pair of prefixes.
void add_rows(std::vector<Correspondence>& table, const std::string& original_prefix,
              const std::string& diffusers_prefix, std::span<const Correspondence> rows);

/// Appends `rows` for each numbered block that `layers` has under either prefix.
void add_blocks(std::vector<Correspondence>& table, const LayerNames& layers,
                const std::string& original_prefix, const std::string& diffusers_prefix,
                std::span<const Correspondence> rows);

/// "list.3.".
std::string numbered(const std::string& list, int number);

bool has_prefix(const LayerNames& layers, const std::string& prefix);

/// What follows `prefix` in each layer name that has it.
std::vector<std::string> names_under(const LayerNames& layers, const std::string& prefix);

std::vector<Correspondence> flux_table(const LayerNames& layers);
std::vector<Correspondence> wan_table(const LayerNames& layers);
std::vector<Correspondence> unet_table(const LayerNames& layers);
std::vector<Correspondence> clip_table(const LayerNames& layers);
std::vector<Correspondence> vae_table(const LayerNames& layers);

/// transformers' name for one of llama.cpp's. Any other name as it is.
std::string t5_name_from_gguf(const std::string& name);

}  // namespace flyweight
