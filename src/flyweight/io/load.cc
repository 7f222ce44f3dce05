#include "flyweight/io/load.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "flyweight/io/text.h"

namespace flyweight {
namespace {

/// Levels that files put before a model's own names.
constexpr std::array<std::string_view, 4> kFilePrefixes{"", "model.diffusion_model.",
                                                        "diffusion_model.", "text_model."};

/// Constants that older library versions saved, and that models now compute.
constexpr std::array<std::string_view, 2> kHarmlessSuffixes{"position_ids", "logit_scale"};

std::set<std::string> names_of(const std::vector<ParameterInfo>& parameters) {
  std::set<std::string> names;
  for (const ParameterInfo& parameter : parameters) names.insert(parameter.name);
  return names;
}

bool same_bytes(const Checkpoint& checkpoint, const std::string& a, const std::string& b) {
  if (a.empty() || b.empty()) return a == b;
  const at::Tensor left = checkpoint.map(a);
  const at::Tensor right = checkpoint.map(b);
  const bool same = left.scalar_type() == right.scalar_type() && left.sizes() == right.sizes() &&
                    (left.numel() == 0 || std::memcmp(left.const_data_ptr(), right.const_data_ptr(),
                                                      left.nbytes()) == 0);
  release_pages(left);
  release_pages(right);
  return same;
}

}  // namespace

ModelLoader::ModelLoader(const std::filesystem::path& path, std::vector<ParameterInfo> parameters,
                         LoadOptions options)
    : parameters_(std::move(parameters)),
      options_(std::move(options)),
      file_(path, names_of(parameters_)) {
  find_sources();
  const std::set<std::string> used(sources_.begin(), sources_.end());
  for (const auto& [name, entry] : file_.entries()) {
    const auto ends = [&name = name](std::string_view suffix) { return name.ends_with(suffix); };
    if (used.contains(name) || std::ranges::any_of(kHarmlessSuffixes, ends)) continue;
    unused_.push_back(name);
  }
  share_tied_sources();
  check_sources();
}

/// Takes the pair of prefixes under which the most names are found.
void ModelLoader::find_sources() {
  std::ptrdiff_t fewest_missing = PTRDIFF_MAX;
  for (const std::string& model_prefix : {std::string(), options_.model_prefix}) {
    for (const std::string_view file_prefix : kFilePrefixes) {
      std::vector<std::string> sources;
      for (const ParameterInfo& parameter : parameters_) {
        const std::string name =
            std::string(file_prefix) +
            without_prefix(parameter.name, model_prefix).value_or(parameter.name);
        sources.push_back(file_.entries().contains(name) ? name : "");
      }
      if (const auto missing = std::ranges::count(sources, ""); missing < fewest_missing) {
        fewest_missing = missing;
        sources_ = std::move(sources);
      }
    }
  }
}

void ModelLoader::share_tied_sources() {
  std::map<std::int64_t, std::string> first_source;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (!sources_[i].empty()) first_source.emplace(parameters_[i].identity, sources_[i]);
  }
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const auto found = first_source.find(parameters_[i].identity);
    if (found == first_source.end() || found->second == sources_[i]) continue;
    const std::string& first = found->second;
    if (sources_[i].empty() || (same_bytes(file_.checkpoint(), first, sources_[i]) &&
                                same_bytes(file_.checkpoint(), file_.entries().at(first).scale,
                                           file_.entries().at(sources_[i]).scale))) {
      sources_[i] = first;
    }
  }
}

void ModelLoader::check_sources() const {
  const std::string file = file_.checkpoint().path().string();
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const ParameterInfo& parameter = parameters_[i];
    if (sources_[i].empty()) {
      missing.push_back(parameter.name);
    } else if (const auto& shape = file_.record(sources_[i]).shape; shape != parameter.shape) {
      misshapen.push_back(c10::str(parameter.name, " is ", at::IntArrayRef(shape),
                                   " in the file and ", at::IntArrayRef(parameter.shape),
                                   " in the model"));
    }
  }
  TORCH_CHECK_VALUE(missing.empty(), file, " is missing ", missing.size(), " of the model's ",
                    sources_.size(), " tensors: ", some_of(missing), ".",
                    unused_.empty() ? "" : " It has others instead: " + some_of(unused_) + ".");
  TORCH_CHECK_VALUE(misshapen.empty(), file,
                    " is for a model of another size: ", some_of(misshapen), ".");
}

LazyWeight::Pointer ModelLoader::weight(std::size_t parameter,
                                        std::optional<Quantization> format) const {
  LazyWeight::Pointer stored = file_.lazy_weight(sources_.at(parameter));
  if (!options_.mapped)
    stored = std::make_shared<LazyWeight>(stored->made_from(stored->file()->read()));
  const auto width = [](Format of) { return c10::elementSize(traits(of).code_type); };
  return format && width(format->format) < width(stored->form().format())
             ? stored->quantized(*format)
             : stored;
}

at::Tensor ModelLoader::tensor(std::size_t parameter, at::ScalarType type) const {
  const std::string& name = sources_.at(parameter);
  if (parameters_[parameter].floating) {
    const Weight stored = file_.lazy_weight(name)->made_from(file_.checkpoint().read(name));
    return stored.is_plain(type) ? stored.codes() : stored.decode(type);
  }
  const std::string& scale = file_.entries().at(name).scale;
  TORCH_CHECK_VALUE(scale.empty(), "In ", file_.checkpoint().path().string(), ", ", scale,
                    " is unused: the model holds ", name, " as ", type, ".");
  return file_.checkpoint().read(name).to(type);
}

}  // namespace flyweight
