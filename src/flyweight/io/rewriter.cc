#include "flyweight/io/rewriter.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "flyweight/io/markers.h"
#include "flyweight/io/weight_rows.h"
#include "flyweight/io/weight_writer.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

constexpr std::int64_t kRunValues = 1 << 22;
/// A weight up to this size stays mapped between measuring and rounding it.
constexpr std::int64_t kMostMappedBytes = 160 << 20;

bool same_storage(const Weight& a, const Weight& b) {
  return a.format() == b.format() && a.scaling() == b.scaling() &&
         a.layout().rotation == b.layout().rotation;
}

/// ComfyUI's current layout cannot mix with the older ones, so it is all or nothing.
bool can_keep_layout(const WeightFile& file, const std::map<std::string, Weight>& forms) {
  return std::ranges::all_of(forms, [&](const auto& named) {
    const auto entry = file.entries().find(named.first);
    return entry == file.entries().end() ||
           (entry->second.codes == named.first && same_storage(*entry->second.form, named.second));
  });
}

/// Calls `body` on the weight's runs of rows.
template <class Body>
void for_each_run(const LazyWeight::Pointer& weight, bool release, const Body& body) {
  const Weight& form = weight->form();
  const std::int64_t rows = row_count(form.shape());
  const std::int64_t run_rows =
      form.has_whole_rows()
          ? kernels::ceil_div(kRunValues, std::max<std::int64_t>(1, column_count(form.shape())))
          : rows;
  for (std::int64_t first = 0; first == 0 || first < rows;
       first += std::max<std::int64_t>(1, run_rows)) {
    const Weight run = cut_rows(weight, first, std::min(run_rows, rows - first))->values();
    body(run);
    if (release) release_pages(run.codes());
  }
}

}  // namespace

Rewriter::Rewriter(const WeightFile& file, std::map<std::string, Weight> forms,
                   const std::filesystem::path& output, bool may_keep_layout)
    : file_(file),
      forms_(std::move(forms)),
      keeps_layout_(may_keep_layout && can_keep_layout(file, forms_)),
      writer_(output, declarations(), metadata()) {
  for (const std::string& name : copied()) copy(name, name);
}

std::string Rewriter::kept_scale(const std::string& name) const {
  return keeps_layout_ && file_.entries().contains(name) ? file_.entries().at(name).scale : "";
}

std::vector<std::string> Rewriter::copied() const {
  std::set<std::string> rewritten;
  for (const auto& [name, form] : forms_) rewritten.insert({name, kept_scale(name)});
  std::vector<std::string> names;
  for (const auto& [name, record] : file_.checkpoint().records()) {
    if (!rewritten.contains(name) && (keeps_layout_ || file_.entries().contains(name))) {
      names.push_back(name);
    }
  }
  return names;
}

std::vector<TensorDeclaration> Rewriter::declarations() const {
  const Checkpoint& checkpoint = file_.checkpoint();
  std::vector<TensorDeclaration> tensors;
  for (const auto& [name, form] : forms_) {
    const std::vector<TensorDeclaration> own = declare_weight(name, form);
    if (const std::string scale = kept_scale(name); !scale.empty()) {
      tensors.push_back(own.front());
      tensors.push_back({scale, at::kFloat, checkpoint.records().at(scale).shape});
    } else {
      tensors.insert(tensors.end(), own.begin(), own.end());
    }
  }
  for (const std::string& name : copied()) {
    tensors.push_back({name, checkpoint.type_of(name), checkpoint.records().at(name).shape});
  }
  return tensors;
}

Metadata Rewriter::metadata() const {
  Metadata metadata = file_.checkpoint().metadata();
  if (file_.checkpoint().is_gguf()) metadata["format"] = "pt";  // loaders look for it
  if (keeps_layout_) return metadata;
  for (const std::string_view key : {kMarkersKey, kToolkitMarkersKey})
    metadata.erase(std::string(key));
  return metadata;
}

void Rewriter::copy(const std::string& from, const std::string& to) {
  FileTensor whole = file_.checkpoint().locate(from);
  const std::int64_t count = c10::multiply_integers(whole.shape);
  whole.shape = {count};
  for (std::int64_t first = 0; first < count; first += kRunValues) {
    const at::Tensor run = whole.rows(first, std::min(kRunValues, count - first)).map();
    writer_.append(to, run);
    release_pages(run);
  }
}

void Rewriter::finish(const std::string& name, const at::Tensor& scales) {
  if (const std::string scale = kept_scale(name); !scale.empty()) {
    writer_.append(scale, scales);
  } else {
    write_companions(writer_, name, forms_.at(name), scales);
  }
  file_.checkpoint().release_all_pages();
}

void Rewriter::write(const std::string& name, const Weight& weight) {
  writer_.append(name, weight.codes());
  finish(name, weight.scales());
}

RoundingError Rewriter::transcode(const std::string& name) {
  const LazyWeight::Pointer source = file_.lazy_weight(name);
  const Weight& form = forms_.at(name);
  if (same_storage(source->form(), form)) {
    copy(file_.entries().at(name).codes, name);
    finish(name, source->file_scales());
    return {};
  }

  at::Tensor whole_scale;
  if (form.scaling() == Scaling::kTensor) {
    std::vector<at::Tensor> peaks;
    for_each_run(source, source->form().stored_bytes() > kMostMappedBytes,
                 [&](const Weight& run) { peaks.push_back(finite_peak(run, form.format())); });
    whole_scale = scales_for_peaks(at::cat(peaks).amax(), form.format());
  }
  RoundingError error;
  std::vector<at::Tensor> row_scales;
  for_each_run(source, true, [&](const Weight& run) {
    const Weight rounded = form.scaling() == Scaling::kTensor
                               ? encode(run, form.format(), whole_scale)
                               : quantize(run, Quantization(form.format(), form.scaling()));
    error += rounding_error(run, rounded);
    writer_.append(name, rounded.codes());
    if (form.scaling() == Scaling::kRow) row_scales.push_back(rounded.scales().flatten());
  });
  finish(name, row_scales.empty() ? whole_scale : at::cat(row_scales));
  return error;
}

}  // namespace flyweight
