#include "flyweight/pipeline/flux_files.h"

#include "flyweight/io/file.h"
#include "flyweight/io/folders.h"

namespace flyweight {
namespace {

namespace fs = std::filesystem;

struct Part {
  std::string_view title;
  std::string_view folder;      ///< in a diffusers pipeline
  std::string_view sign;        ///< a tensor that only it has
  std::string_view config_key;  ///< whose value says what a config is for
  std::string_view config_kind;
  std::string_view sized;  ///< a tensor whose first size is `usual_size` in FLUX.1
  std::int64_t usual_size;
  std::string_view advice;
};

constexpr Part kTransformer{"FLUX.1 transformer",
                            "transformer",
                            "time_text_embed.timestep_embedder.linear_1.weight",
                            "_class_name",
                            "FluxTransformer2DModel",
                            "single_transformer_blocks.0.attn.norm_q.weight",
                            128,
                            "Give --model a file such as flux1-dev.safetensors, from "
                            "huggingface.co/black-forest-labs/FLUX.1-dev or FLUX.1-schnell."};
constexpr Part kT5{"T5 text encoder",
                   "text_encoder_2",
                   "encoder.block.0.layer.0.SelfAttention.q.weight",
                   "model_type",
                   "t5",
                   "encoder.final_layer_norm.weight",
                   4096,
                   "Give --t5 a file such as t5xxl_fp8_e4m3fn_scaled.safetensors, from "
                   "huggingface.co/comfyanonymous/flux_text_encoders."};
constexpr Part kClip{"CLIP text encoder",
                     "text_encoder",
                     "encoder.layers.0.self_attn.q_proj.weight",
                     "model_type",
                     "clip_text_model",
                     "final_layer_norm.weight",
                     768,
                     "Give --clip the file clip_l.safetensors, from "
                     "huggingface.co/comfyanonymous/flux_text_encoders."};
constexpr Part kVae{
    "VAE",
    "vae",
    "decoder.conv_in.weight",
    "_class_name",
    "AutoencoderKL",
    "decoder.conv_in.weight",
    512,
    "Give --vae the file ae.safetensors, from huggingface.co/black-forest-labs/FLUX.1-schnell."};

/// None unless it says that it is for this kind of model.
Config config_in(const fs::path& folder, const Part& part) {
  const Config config(folder / "config.json");
  return config.get<std::string>(std::string(part.config_key)) == part.config_kind ? config
                                                                                   : Config();
}

/// Whether the config beside a file is its own, and not that of another file in a shared folder.
bool has_own_folder(const fs::path& file) {
  const std::string name = file.filename().string();
  return name.starts_with("diffusion_pytorch_model") || name.starts_with("model.") ||
         name.starts_with("model-");
}

bool has_usual_size(const FileComponent& tensors, const Part& part) {
  const std::optional<TensorSource> tensor = tensors.find(std::string(part.sized));
  return tensor && row_count(tensor->shape) == part.usual_size;
}

class Finder {
 public:
  explicit Finder(const FluxFiles& files) : files_(files) {
    for (const fs::path& path :
         {files.model, files.t5, files.clip, files.vae, files.tokenizers, files.base}) {
      if (!path.empty() && !fs::exists(path))
        throw_file_error(path, ENOENT,
                         "Name a file or folder on this machine: nothing is downloaded");
    }
    for (const fs::path& path : {files.model, files.base}) {
      if (is_pipeline_folder(path)) pipelines_.push_back(main_snapshot(path));
    }
    TORCH_CHECK_VALUE(files.base.empty() || is_pipeline_folder(files.base), files.base.string(),
                      " is not a diffusers pipeline's folder.");
  }

  ModelSource model(const Part& part, const fs::path& own_path) {
    std::shared_ptr<const FileComponent> tensors;
    for (const fs::path& path :
         own_path.empty() ? std::vector{files_.model, files_.base} : std::vector{own_path}) {
      if (!tensors && !path.empty()) tensors = look_in(path, part);
    }
    if (!tensors) {
      const fs::path& searched = own_path.empty() ? files_.model : own_path;
      note_missing(part.title,
                   is_pipeline_folder(searched) ? main_snapshot(searched) / part.folder : searched,
                   part.advice);
      return {};
    }
    const fs::path& file = tensors->file().checkpoint().path();
    if (const Config own = has_own_folder(file) ? config_in(file.parent_path(), part) : Config();
        own.exists()) {
      return {tensors, own};
    }
    Config config;
    for (const fs::path& pipeline : pipelines_) {
      if (!config.exists()) config = config_in(pipeline / part.folder, part);
    }
    if (!config.exists() && !has_usual_size(*tensors, part))
      config = config_in(file.parent_path(), part);
    return {tensors, config, /*config_is_borrowed=*/true};
  }

  /// Empty if it is missing.
  fs::path tokenizer(std::string_view title, std::string_view folder, std::string_view other_name) {
    const std::vector<fs::path> roots =
        files_.tokenizers.empty() ? pipelines_ : std::vector{main_snapshot(files_.tokenizers)};
    for (const fs::path& root : roots) {
      for (const std::string_view name : {folder, other_name}) {
        if (fs::is_directory(root / name)) return root / name;
      }
    }
    note_missing(title, roots.empty() ? files_.model : roots.front() / folder,
                 c10::str("Checkpoints hold no tokenizers. Give --tokenizers a folder that has ",
                          folder, "/, from huggingface.co/black-forest-labs/FLUX.1-schnell."));
    return {};
  }

  /// A dev transformer never borrows schnell's schedule, nor the reverse.
  [[nodiscard]] Config scheduler(const ModelSource& transformer) const {
    const bool is_dev =
        transformer.tensors->find("time_text_embed.guidance_embedder.linear_1.weight").has_value();
    for (const fs::path& pipeline : pipelines_) {
      const Config config(pipeline / "scheduler/scheduler_config.json");
      const bool is_like_dev = config.get<bool>("use_dynamic_shifting").value_or(false);
      const bool is_like_schnell = !is_like_dev && config.get<double>("shift").value_or(1) == 1;
      const bool is_own = is_pipeline_folder(files_.model) && pipeline == pipelines_.front();
      if (config.exists() && (is_own || !(is_dev ? is_like_schnell : is_like_dev))) return config;
    }
    return {};
  }

  void require_all_found() const {
    TORCH_CHECK_VALUE(missing_.empty(), "Parts of FLUX.1 are missing:", missing_);
  }

 private:
  std::shared_ptr<const FileComponent> look_in(fs::path path, const Part& part) {
    if (is_pipeline_folder(path)) {
      path = main_snapshot(path) / part.folder;
      if (!holds_weights(path)) return nullptr;
    }
    path = index_of_shard(path);
    auto& components = opened_[path];
    if (components.empty()) components = possible_components(std::make_shared<WeightFile>(path));
    for (const auto& component : components) {
      if (component->find(std::string(part.sign))) return component;
    }
    return nullptr;
  }

  void note_missing(std::string_view title, const fs::path& searched, std::string_view advice) {
    missing_ += c10::str("\n  The ", title, " is not in ", searched.string(), ". ", advice);
  }

  const FluxFiles& files_;
  std::vector<fs::path> pipelines_;
  std::map<fs::path, std::vector<std::shared_ptr<const FileComponent>>> opened_;
  std::string missing_;
};

}  // namespace

FluxSources find_sources(const FluxFiles& files) {
  TORCH_CHECK_VALUE(!files.model.empty(), "Name a model.");
  Finder finder(files);
  FluxSources sources;
  sources.transformer = finder.model(kTransformer, files.model);
  sources.t5 = finder.model(kT5, files.t5);
  sources.clip = finder.model(kClip, files.clip);
  sources.vae = finder.model(kVae, files.vae);
  const fs::path clip_tokenizer = finder.tokenizer("CLIP tokenizer", "tokenizer", "clip");
  const fs::path t5_tokenizer = finder.tokenizer("T5 tokenizer", "tokenizer_2", "t5");
  finder.require_all_found();
  sources.clip_tokenizer = read_clip_tokenizer(clip_tokenizer);
  sources.t5_tokenizer = read_t5_tokenizer(t5_tokenizer);
  sources.scheduler = finder.scheduler(sources.transformer);
  return sources;
}

}  // namespace flyweight
