// Finding FLUX.1's parts among the files that a user names.
#pragma once

#include "flyweight/models/scope.h"
#include "flyweight/text/tokenizer.h"

namespace flyweight {

/// Each path but `model` may be empty. A part is taken from its own path, else from `model`, else
/// from `base`.
struct FluxFiles {
  /// A diffusers pipeline's folder, an all-in-one file, or the transformer alone.
  std::filesystem::path model;
  std::filesystem::path t5 = {}, clip = {}, vae = {};
  /// Holds the folders `tokenizer` and `tokenizer_2`, or `clip` and `t5`.
  std::filesystem::path tokenizers = {};
  /// A diffusers pipeline's folder, for whatever the others lack, configs included.
  std::filesystem::path base = {};
};

struct FluxSources {
  ModelSource transformer, t5, clip, vae;
  std::unique_ptr<Tokenizer> clip_tokenizer, t5_tokenizer;
  Config scheduler;
};

/// Reads only headers, configs and vocabularies. Throws one error that lists every missing part,
/// and where such files come from.
FluxSources find_sources(const FluxFiles& files);

}  // namespace flyweight
