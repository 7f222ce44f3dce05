// Finding checkpoints in the folders that diffusers and the Hugging Face cache make.
#pragma once

#include <filesystem>
#include <vector>

namespace flyweight {

/// A cache's `models--org--name` folder as its main snapshot, and a model_index.json as its folder.
/// Any other path as it is.
std::filesystem::path main_snapshot(const std::filesystem::path& path);

/// The folders of a pipeline's models, or else the path itself.
std::vector<std::filesystem::path> models_in(const std::filesystem::path& path);

bool is_pipeline_folder(const std::filesystem::path& path);

/// The index beside a shard. Any other path as it is.
std::filesystem::path index_of_shard(const std::filesystem::path& path);

/// Whether it is a folder with any file of weights, readable or not.
bool holds_weights(const std::filesystem::path& path);

/// The one file or shard index that a folder holds. Any other path as it is.
std::filesystem::path checkpoint_at(const std::filesystem::path& path);

}  // namespace flyweight
