#pragma once

#include "flyweight/io/safetensors.h"
#include "flyweight/io/weight_file.h"
#include "flyweight/quant/quantize.h"

namespace flyweight {

/// Writes a checkpoint again, under the same names and with the same metadata, with its weights in
/// other forms. `output` changes only on `commit`.
class Rewriter {
 public:
  /// `forms` are outlines of every weight to be written; the file's other entries are copied now.
  /// With `may_keep_layout`, scales and markers stay as the file has them if no form differs.
  Rewriter(const WeightFile& file, std::map<std::string, Weight> forms,
           const std::filesystem::path& output, bool may_keep_layout);

  void write(const std::string& name, const Weight& weight);

  /// Writes one of the file's own weights, a few megabytes at a time, rounded to nearest.
  RoundingError transcode(const std::string& name);

  void commit() { writer_.commit(); }

 private:
  [[nodiscard]] std::vector<std::string> copied() const;
  [[nodiscard]] std::vector<TensorDeclaration> declarations() const;
  [[nodiscard]] Metadata metadata() const;
  /// The name under which a weight's scale is kept, or empty.
  [[nodiscard]] std::string kept_scale(const std::string& name) const;
  void copy(const std::string& from, const std::string& to);
  void finish(const std::string& name, const at::Tensor& scales);

  const WeightFile& file_;
  const std::map<std::string, Weight> forms_;
  const bool keeps_layout_;
  SafetensorsWriter writer_;
};

}  // namespace flyweight
