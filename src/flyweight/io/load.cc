#include "flyweight/io/load.h"

#include <algorithm>
#include <cstring>

#include "flyweight/io/folders.h"
#include "flyweight/io/text.h"

namespace flyweight {
namespace {

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  const bool same =
      a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
      (a.numel() == 0 || std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0);
  release_pages(a);
  release_pages(b);
  return same;
}

bool same_values(const Weight& a, const Weight& b) {
  return a.format() == b.format() && a.layout().rotation == b.layout().rotation &&
         same_bytes(a.scales(), b.scales()) && same_bytes(a.codes(), b.codes());
}

LazyWeight::Pointer read_now(const LazyWeight::Pointer& weight) {
  if (!weight->file()) return weight;
  return std::make_shared<LazyWeight>(weight->made_from(weight->file()->read()));
}

}  // namespace

std::string ModelLoader::Match::place() const {
  const std::string file = component->file().checkpoint().path().string();
  return component->prefix().empty() ? file : file + " (under " + component->prefix() + ")";
}

ModelLoader::ModelLoader(const std::filesystem::path& path, std::vector<ParameterInfo> parameters,
                         LoadOptions options)
    : parameters_(std::move(parameters)), options_(std::move(options)), match_(best_match(path)) {
  TORCH_CHECK_VALUE(
      match_.missing.empty(), match_.place(), " is missing ", match_.missing.size(),
      " of the model's ", parameters_.size(), " tensors: ", some_of(match_.missing), ".",
      match_.unused.empty() ? "" : " It has others instead: " + some_of(match_.unused) + ".");
  TORCH_CHECK_VALUE(match_.misshapen.empty(), match_.place(),
                    " is for a model of another size: ", some_of(match_.misshapen), ".");
  find_owners();
}

ModelLoader::Match ModelLoader::match(std::shared_ptr<const FileComponent> component,
                                      const std::string& model_prefix) const {
  Match result{std::move(component)};
  std::map<std::int64_t, TensorSource> tied;
  for (const ParameterInfo& parameter : parameters_) {
    const auto source = result.component->find(
        without_prefix(parameter.name, model_prefix).value_or(parameter.name));
    result.sources.push_back(source.value_or(TensorSource()));
    if (source) tied.emplace(parameter.identity, *source);
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const ParameterInfo& parameter = parameters_[i];
    TensorSource& source = result.sources[i];
    if (source.runs.empty()) source = tied[parameter.identity];
    if (source.runs.empty()) {
      result.missing.push_back(parameter.name);
    } else if (!source.fits(parameter.shape)) {
      result.misshapen.push_back(c10::str(parameter.name, " is ", at::IntArrayRef(source.shape),
                                          " in the file and ", at::IntArrayRef(parameter.shape),
                                          " in the model"));
    }
  }
  result.unused = result.component->unused(result.sources);
  return result;
}

ModelLoader::Match ModelLoader::best_match(const std::filesystem::path& path) const {
  std::set<std::string> names;
  for (const ParameterInfo& parameter : parameters_) names.insert(parameter.name);
  std::vector<Match> matches;
  std::exception_ptr failure;  // a pipeline's other models may be absent or unreadable
  std::vector<std::string> reasons;
  for (const std::filesystem::path& model : models_in(path)) {
    try {
      for (const auto& component :
           possible_components(std::make_shared<WeightFile>(model, names))) {
        for (const std::string& model_prefix : std::set{std::string(), options_.model_prefix}) {
          matches.push_back(match(component, model_prefix));
        }
      }
    } catch (const c10::ValueError& error) {
      failure = std::current_exception();
      reasons.push_back(error.msg());
    } catch (const std::filesystem::filesystem_error& error) {
      failure = std::current_exception();
      reasons.push_back(error.path1().string() + ": " + reason_of(error) + ".");
    }
  }
  const auto rank = [](const Match& m) { return std::pair(m.faults(), m.unused.size()); };
  std::ranges::stable_sort(matches, {}, rank);
  if (failure && (matches.empty() || matches.front().faults() * 2 > parameters_.size())) {
    TORCH_CHECK_VALUE(reasons.size() == 1, "No readable model of the pipeline ", path.string(),
                      " fits this one.\n", c10::Join("\n", reasons));
    std::rethrow_exception(failure);
  }
  const Match& best = matches.front();
  for (const Match& other : matches) {
    const bool differs =
        &other.component->file() != &best.component->file() || other.sources != best.sources;
    TORCH_CHECK_VALUE(best.faults() != 0 || rank(other) != rank(best) || !differs,
                      "This model fits both ", best.place(), " and ", other.place(),
                      ". Give the one that you mean as a file or folder of its own.");
  }
  return best;
}

void ModelLoader::find_owners() {
  std::map<std::int64_t, std::size_t> first_of;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const std::size_t first = first_of.emplace(parameters_[i].identity, i).first->second;
    const auto values = [&](std::size_t of) {
      return match_.component->weight(match_.sources[of], parameters_[of].shape)->values();
    };
    const bool shared = match_.sources[first] == match_.sources[i] ||
                        (parameters_[i].floating && same_values(values(first), values(i)));
    owners_.push_back(shared ? first : i);
  }
}

LazyWeight::Pointer ModelLoader::weight(std::size_t parameter,
                                        std::optional<Quantization> format) const {
  LazyWeight::Pointer stored =
      match_.component->weight(match_.sources.at(parameter), parameters_[parameter].shape);
  if (!options_.mapped) stored = read_now(stored);
  return format ? stored->narrowed(*format) : stored;
}

at::Tensor ModelLoader::tensor(std::size_t parameter, at::ScalarType type) const {
  const TensorSource& source = match_.sources.at(parameter);
  const at::IntArrayRef shape = parameters_[parameter].shape;
  if (parameters_[parameter].floating) {
    const Weight stored = read_now(match_.component->weight(source, shape))->values();
    return stored.is_plain(type) ? stored.codes() : stored.decode(type);
  }
  const WeightFile& file = match_.component->file();
  const std::string& name = source.runs.front().name;
  const WeightFile::Entry& entry = file.entries().at(name);
  TORCH_CHECK_VALUE(entry.scale.empty(), "In ", file.checkpoint().path().string(), ", ",
                    entry.scale, " is unused: the model holds ", name, " as ", type, ".");
  TORCH_CHECK_VALUE(source.runs.size() == 1 && file.record(name).shape == source.shape, "In ",
                    file.checkpoint().path().string(), ", ", name,
                    " is a weight, and the model holds it as ", type, ".");
  return file.checkpoint().read(entry.codes).to(type).view(shape);
}

}  // namespace flyweight
