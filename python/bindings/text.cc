// For the tests that compare tokens and encodings with those of transformers.

#include "bindings.h"
#include "flyweight/models/t5.h"
#include "flyweight/text/tokenizer.h"

namespace flyweight::python {
namespace {

using IdsAndDropped = std::pair<std::vector<std::int64_t>, std::int64_t>;

std::vector<IdsAndDropped> tokenize(const std::string& kind, const std::filesystem::path& folder,
                                    const std::vector<std::string>& texts, std::int64_t length) {
  if (kind != "clip" && kind != "t5") {
    throw std::invalid_argument("There is no tokenizer '" + kind + "': choose 'clip' or 't5'.");
  }
  const auto tokenizer = kind == "clip" ? read_clip_tokenizer(folder) : read_t5_tokenizer(folder);
  std::vector<IdsAndDropped> results;
  for (const std::string& text : texts) {
    Tokens tokens = tokenizer->encode(text, length);
    results.emplace_back(std::move(tokens.ids), tokens.dropped);
  }
  return results;
}

at::Tensor encode_with_t5(const std::filesystem::path& folder,
                          const std::vector<std::int64_t>& ids) {
  ModelWeights weights;
  const ModelSource source{
      std::make_shared<FileComponent>(std::make_shared<WeightFile>(folder), ""),
      Config(folder / "config.json")};
  return T5(Scope(source, "t5", {}, weights)).encode(ids);
}

}  // namespace

void bind_text(py::module_& module) {
  module.def("tokenize", tokenize, WithoutGil());
  module.def("encode_with_t5", encode_with_t5, WithoutGil());
}

}  // namespace flyweight::python
