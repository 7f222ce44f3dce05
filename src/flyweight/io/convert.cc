#include "flyweight/io/convert.h"

#include <c10/util/accumulate.h>

#include "flyweight/io/rewriter.h"

namespace flyweight {

std::vector<ConvertedTensor> convert_file(const WeightFile& file,
                                          const std::filesystem::path& output,
                                          const StorageRequest& request, const Progress& progress) {
  const std::map<std::string, Weight> forms = plan_storage(file, parameters_of(file), request);
  std::int64_t total_values = 0;
  for (const auto& [name, form] : forms) total_values += c10::multiply_integers(form.shape());

  Rewriter rewriter(file, forms, output, /*may_keep_layout=*/false);
  std::vector<ConvertedTensor> converted;
  std::int64_t done_values = 0;
  for (const auto& [name, form] : forms) {
    converted.push_back({name, file.entries().at(name).form->format(), form.format(),
                         form.stored_bytes(), rewriter.transcode(name).relative()});
    done_values += c10::multiply_integers(form.shape());
    if (progress) progress(done_values, total_values);
  }
  rewriter.commit();
  return converted;
}

}  // namespace flyweight
