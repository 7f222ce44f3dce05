#include "flyweight/io/file_component.h"

#include <algorithm>
#include <array>

#include "flyweight/io/file_parameters.h"
#include "flyweight/io/naming/components.h"
#include "flyweight/io/text.h"
#include "flyweight/io/weight_rows.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// Constants that older library versions saved, and the parts of T5 and CLIP that come after or
/// beside the text encoder.
bool is_harmless(const std::string& name, const Recognition& recognition) {
  if (name.ends_with("position_ids") || name.ends_with("logit_scale")) return true;
  return recognition.architecture != nullptr &&
         std::ranges::any_of(recognition.architecture->optional_parts,
                             [&](std::string_view part) { return name.starts_with(part); });
}

/// What diffusers once called the layers of an attention block, as its older files still do.
std::optional<std::string> former_name(const std::string& layer) {
  constexpr std::array<std::pair<std::string_view, const char*>, 4> kRenamed{
      {{".to_q", ".query"}, {".to_k", ".key"}, {".to_v", ".value"}, {".to_out.0", ".proj_attn"}}};
  if (layer.find(".attentions.") == std::string::npos) return std::nullopt;
  for (const auto& [current, former] : kRenamed) {
    if (const auto block = without_suffix(layer, current)) return *block + former;
  }
  return std::nullopt;
}

}  // namespace

bool TensorSource::fits(at::IntArrayRef wanted) const {
  return same_apart_from_ones(shape, wanted) ||
         (wanted.size() == 5 && shape.size() == 4 && wanted[0] * wanted[1] == shape[0] &&
          wanted.slice(2) == at::IntArrayRef(shape).slice(1));
}

FileComponent::FileComponent(std::shared_ptr<const WeightFile> file, std::string prefix)
    : file_(std::move(file)),
      prefix_(std::move(prefix)),
      parameters_(parameters_of(*file_)),
      index_(parameters_, prefix_) {}

std::optional<TensorSource> FileComponent::find(const std::string& name) const {
  if (const std::string full = prefix_ + name; file_->entries().contains(full)) {
    const std::vector<std::int64_t> shape = file_->shape(full);
    return TensorSource{{{full, 0, row_count(shape)}}, shape};
  }
  const auto [layer, is_bias] = split_parameter_name(name);
  const Site* site = index_.find(layer);
  if (const auto former = former_name(layer); former && site == nullptr)
    site = index_.find(*former);
  if (site == nullptr) return std::nullopt;
  TensorSource source;
  for (const auto& [part, first_row, rows] : *site) {
    const ParameterInfo* tensor = is_bias ? part.bias : part.weight;
    if (tensor == nullptr) return std::nullopt;
    const bool whole = rows == row_count(part.weight->shape);
    if (whole && site->size() == 1) {
      source = {{{tensor->name, 0, row_count(tensor->shape)}}, tensor->shape};
      break;
    }
    if (tensor->shape.empty() || tensor->shape.front() != row_count(part.weight->shape)) {
      return std::nullopt;
    }
    std::vector<std::int64_t> shape = tensor->shape;
    shape.front() = source.runs.empty() ? 0 : source.shape.front();
    if (!source.runs.empty() && shape != source.shape) return std::nullopt;
    shape.front() += rows;
    source.shape = shape;
    source.runs.push_back({tensor->name, first_row, rows});
  }
  // OpenCLIP multiplies by a bare matrix where transformers has a linear layer.
  source.transposed = layer.ends_with("text_projection") && source.shape.size() == 2 &&
                      name.ends_with(".weight") != source.runs.front().name.ends_with(".weight");
  if (source.transposed) std::ranges::reverse(source.shape);
  return source;
}

LazyWeight::Pointer FileComponent::weight(const TensorSource& source, at::IntArrayRef shape) const {
  std::vector<LazyWeight::Pointer> parts;
  parts.reserve(source.runs.size());
  for (const auto& [name, first_row, rows] : source.runs) {
    parts.push_back(cut_rows(file_->lazy_weight(name), first_row, rows));
  }
  LazyWeight::Pointer whole = stack_rows(parts);
  if (source.transposed) {
    whole = std::make_shared<LazyWeight>(Weight(whole->values().decode(at::kFloat).t()));
  }
  return reshaped(whole, shape);
}

std::vector<std::string> FileComponent::unused(std::span<const TensorSource> sources) const {
  std::map<std::string, std::int64_t> used_rows;
  for (const TensorSource& source : sources) {
    for (const TensorSource::Run& run : source.runs) used_rows[run.name] += run.rows;
  }
  const bool is_one_of_several =
      !prefix_.empty() &&
      std::ranges::count(components_of_file(parameters_), prefix_, &Component::prefix) > 0;
  std::vector<std::string> names;
  for (const auto& [name, entry] : file_->entries()) {
    const std::optional<std::string> own = without_prefix(name, prefix_);
    const bool used = used_rows.contains(name) && used_rows[name] >= row_count(file_->shape(name));
    if (used || (is_one_of_several && !own)) continue;
    if (!is_harmless(own.value_or(name), architecture())) names.push_back(name);
  }
  return names;
}

std::vector<std::shared_ptr<const FileComponent>> possible_components(
    const std::shared_ptr<const WeightFile>& file) {
  std::vector<std::shared_ptr<const FileComponent>> components{
      std::make_shared<FileComponent>(file, "")};
  for (const std::string_view known : known_prefixes()) {
    const std::string prefix(known);
    const auto first = file->entries().lower_bound(prefix);
    if (first != file->entries().end() && first->first.starts_with(prefix)) {
      components.push_back(std::make_shared<FileComponent>(file, prefix));
    }
  }
  return components;
}

}  // namespace flyweight
