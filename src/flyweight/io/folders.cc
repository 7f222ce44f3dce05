#include "flyweight/io/folders.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <regex>
#include <set>

#include "flyweight/io/json.h"
#include "flyweight/io/text.h"

namespace flyweight {

namespace fs = std::filesystem;

namespace {

const std::set<std::string> kReadable{".safetensors", ".sft", ".gguf"};
const std::set<std::string> kPickles{".bin", ".ckpt", ".pt", ".pth"};

/// Sorted, and without hidden ones.
template <class Predicate>
std::vector<std::string> names_in(const fs::path& folder, const Predicate& wanted) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && wanted(name)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> files_in(const fs::path& folder, const std::set<std::string>& extensions) {
  return names_in(folder, [&](const std::string& name) {
    return extensions.contains(lower_case(fs::path(name).extension().string()));
  });
}

}  // namespace

fs::path main_snapshot(const fs::path& path) {
  if (path.filename() == "model_index.json") return fs::absolute(path).parent_path();
  const fs::path snapshots = path / "snapshots";
  if (!fs::is_directory(path) || !fs::is_directory(snapshots)) return path;
  const std::vector<std::string> commits = names_in(snapshots, [](const auto&) { return true; });
  if (commits.size() == 1) return snapshots / commits.front();
  if (!fs::exists(path / "refs/main")) return path;
  const std::string main = read_small_file(path / "refs/main");
  const auto commit = std::ranges::find(commits, main.substr(0, main.find_first_of(" \r\n")));
  return commit == commits.end() ? path : snapshots / *commit;
}

bool is_pipeline_folder(const fs::path& path) {
  const fs::path root = main_snapshot(path);
  if (!fs::is_directory(root)) return false;
  // The oldest pipelines have one model, and keep it beside the index.
  if (fs::exists(root / "model_index.json")) {
    return !fs::exists(root / "diffusion_pytorch_model.safetensors");
  }
  // People download only the parts that they need.
  const auto has = [&](const char* model) { return fs::is_directory(root / model); };
  return !holds_weights(root) && (has("transformer") || has("unet") || has("text_encoder"));
}

std::vector<fs::path> models_in(const fs::path& path) {
  if (!is_pipeline_folder(path)) return {path};
  const fs::path root = main_snapshot(path);
  std::vector<fs::path> models;
  const auto is_model = [&](const std::string& name) {
    return fs::is_directory(root / name) && fs::exists(root / name / "config.json");
  };
  for (const std::string& name : names_in(root, is_model)) models.push_back(root / name);
  TORCH_CHECK_VALUE(!models.empty(), "The pipeline ", root.string(),
                    " has no model's folder. Its download is probably incomplete.");
  return models;
}

fs::path index_of_shard(const fs::path& path) {
  static const std::regex shard(R"((.*)-\d{5}-of-\d{5}\.safetensors)");
  const std::string name = path.filename().string();
  std::smatch parts;
  if (!std::regex_match(name, parts, shard)) return path;
  const fs::path index = path.parent_path() / (parts.str(1) + ".safetensors.index.json");
  TORCH_CHECK_VALUE(fs::exists(index), path.string(),
                    " is one shard of a model. It needs the others and ", index.filename().string(),
                    " beside it.");
  return index;
}

bool holds_weights(const fs::path& path) {
  return fs::is_directory(path) &&
         !(files_in(path, kReadable).empty() && files_in(path, kPickles).empty());
}

fs::path checkpoint_at(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  const fs::path folder = main_snapshot(path);
  // diffusers' and transformers' own names win over variants.
  for (const std::string stem : {"diffusion_pytorch_model", "model", "adapter_model"}) {
    for (const char* suffix : {".safetensors", ".safetensors.index.json"}) {
      if (fs::exists(folder / (stem + suffix))) return folder / (stem + suffix);
    }
  }
  std::vector<std::string> found = files_in(folder, {".json"});
  std::erase_if(found, [](const std::string& name) {
    return lower_case(name).find(".safetensors.index.") == std::string::npos;
  });
  if (found.empty()) found = files_in(folder, kReadable);
  if (found.empty()) {
    const std::vector<std::string> pickles = files_in(folder, kPickles);
    TORCH_CHECK_VALUE(pickles.empty(), "The folder ", folder.string(), " holds only pickles (",
                      some_of(pickles), "), which can run code. Download the safetensors files.");
  }
  TORCH_CHECK_VALUE(!found.empty(), "The folder ", folder.string(),
                    " holds no safetensors file and no GGUF file. ",
                    is_pipeline_folder(folder) ? "It is a pipeline: name a component's subfolder."
                                               : "Is its download complete?");
  TORCH_CHECK_VALUE(found.size() == 1, "The folder ", folder.string(),
                    " holds several checkpoints: ", some_of(found), ". Name one.");
  return folder / found.front();
}

}  // namespace flyweight
