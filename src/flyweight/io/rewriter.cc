#include "flyweight/io/rewriter.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "flyweight/io/markers.h"
#include "flyweight/io/weight_rows.h"
#include "flyweight/io/weight_writer.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// A run stays in a core's cache, and its codes come from the heap and not from new pages.
constexpr std::int64_t kRunBytes = kLeastOwnPagesBytes - 1;
/// Of the input, mapped at once.
constexpr std::int64_t kBatchBytes = 48 << 20;
constexpr std::int64_t kCopiedValues = 1 << 22;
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

/// A weight's rows in runs, each of which one thread reads, rounds and writes.
class Runs {
 public:
  Runs(LazyWeight::Pointer weight, const Weight& target)
      : weight_(std::move(weight)), rows_(row_count(target.shape())) {
    const std::int64_t row_bytes = column_count(target.shape()) * target.codes().element_size();
    const bool divides = weight_->file() && weight_->form().has_whole_rows() && row_bytes > 0;
    run_rows_ = std::max<std::int64_t>(1, divides ? kRunBytes / row_bytes : rows_);
  }

  [[nodiscard]] std::int64_t size() const {
    return std::max<std::int64_t>(1, kernels::ceil_div(rows_, run_rows_));
  }

  [[nodiscard]] std::int64_t first_row(std::int64_t run) const { return run * run_rows_; }

  /// Calls `body(run, values)` for each.
  template <class Body>
  void for_each(bool release, const Body& body) const {
    const std::int64_t batch =
        kernels::ceil_div(size(), 1 + weight_->form().stored_bytes() / kBatchBytes);
    for (std::int64_t first = 0; first < size(); first += batch) {
      run_tasks(std::min(batch, size() - first), [&](std::int64_t i) {
        const std::int64_t row = first_row(first + i);
        body(first + i, cut_rows(weight_, row, std::min(run_rows_, rows_ - row))->values());
      });
      if (release && weight_->file()) weight_->file()->ranges.front().mapping->release_pages();
    }
  }

 private:
  LazyWeight::Pointer weight_;
  std::int64_t rows_, run_rows_;
};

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
  for (std::int64_t first = 0; first < count; first += kCopiedValues) {
    const at::Tensor run = whole.rows(first, std::min(kCopiedValues, count - first)).map();
    writer_.write(to, run, first);
    release_pages(run);
  }
}

void Rewriter::finish(const std::string& name, const at::Tensor& scales) {
  if (const std::string scale = kept_scale(name); !scale.empty()) {
    writer_.write(scale, scales);
  } else {
    write_companions(writer_, name, forms_.at(name), scales);
  }
  file_.checkpoint().release_all_pages();
}

void Rewriter::write(const std::string& name, const Weight& weight) {
  writer_.write(name, weight.codes());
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

  const Runs runs(source, form);
  at::Tensor whole_scale;
  if (form.scaling() == Scaling::kTensor) {
    std::vector<at::Tensor> peaks(runs.size());
    runs.for_each(
        source->form().stored_bytes() > kMostMappedBytes,
        [&](std::int64_t i, const Weight& run) { peaks[i] = finite_peak(run, form.format()); });
    whole_scale = scales_for_peaks(at::cat(peaks).amax(), form.format());
  }
  std::vector<RoundingError> errors(runs.size());
  std::vector<at::Tensor> row_scales(form.scaling() == Scaling::kRow ? runs.size() : 0);
  runs.for_each(true, [&](std::int64_t i, Weight run) {
    Format format = form.format();
    if (const std::int32_t rotation = form.layout().rotation; rotation != 1) {
      // Rotating once serves all three passes, and keeps the size of the error.
      run = Weight(run.rotated(rotation).decode(at::kFloat));
      format = Format::kInt8;
    }
    const Weight rounded = form.scaling() == Scaling::kTensor
                               ? encode(run, format, whole_scale)
                               : quantize(run, Quantization(format, form.scaling()));
    errors[i] = rounding_error(run, rounded);
    writer_.write(name, rounded.codes(), runs.first_row(i) * column_count(form.shape()));
    if (!row_scales.empty()) row_scales[i] = rounded.scales().flatten();
  });
  finish(name, row_scales.empty() ? whole_scale : at::cat(row_scales));
  RoundingError error;
  for (const RoundingError& part : errors) error += part;
  return error;
}

}  // namespace flyweight
