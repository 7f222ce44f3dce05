#include "flyweight/adapters/merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <iomanip>
#include <sstream>

#include "flyweight/io/mapping.h"
#include "flyweight/quant/devices.h"

namespace flyweight {
namespace {

/// FNV-1a.
std::uint32_t seed_of(const std::string& name) {
  std::uint32_t hash = 2166136261U;
  for (const unsigned char c : name) hash = (hash ^ c) * 16777619U;
  return hash;
}

/// One merge, on the base's device if that has kernels. LoRAs stay factors; anything else is summed
/// first. Nothing here waits for the device.
class Merger {
 public:
  Merger(const Recipe& recipe, const std::string& name, const MergeOptions& options)
      : base_(recipe.base),
        device_(has_kernels(base_.device()) ? base_.device() : at::kCPU),
        storage_(options.storage.value_or(writable_storage(base_))),
        layout_(base_.layout().as(storage_.format).with_shape(recipe.shape)),
        seed_(seed_of(name)),
        stochastic_(options.rounding ? options.rounding == Rounding::kStochastic
                                     : traits(storage_.format).precision_bits <=
                                           traits(base_.format()).precision_bits),
        before_(as_codes_see_it(base_.shape() == recipe.shape
                                    ? base_.to(device_)
                                    : Weight(recipe.base_values(device_)))),
        start_(recipe.is_row_local()
                   ? before_
                   : as_codes_see_it(Weight(recipe.values(at::kFloat, device_)))) {
    if (recipe.is_row_local()) join_factors(recipe);
  }

  [[nodiscard]] at::Tensor choose_scales() const {
    if (storage_.scaling == Scaling::kNone) return {};
    at::Tensor peaks = kernel_output({row_count(layout_.shape)}, at::kFloat, device_).zero_();
    run_on(device_, kernels::MeasureMerged{exact(), peaks.data_ptr<float>()});
    if (storage_.scaling == Scaling::kTensor) peaks = peaks.amax();
    at::Tensor fresh = scales_for_peaks(peaks, storage_.format);
    if (base_.format() != storage_.format || base_.scaling() != storage_.scaling) return fresh;
    const at::Tensor stored = base_.scales().to(device_);
    const at::Tensor fill = peaks.div(stored.abs().mul(traits(storage_.format).largest_code));
    // The slack is for the largest weight itself, which decodes and encodes with an ulp of error.
    const at::Tensor fits = fill.le(1 + 1e-6);
    // Zeros are stored with a scale of one, which would be far too coarse for what is added to
    // them.
    const at::Tensor placeholder = stored.eq(1).logical_and_(fill.lt(0.1));
    return at::where(fits.logical_and(placeholder.logical_not()), stored, fresh);
  }

  /// The weight, and a kernels::RoundingSums for each row.
  [[nodiscard]] std::pair<Weight, at::Tensor> round(const at::Tensor& scales) const {
    const Weight codes(weight_storage(layout_.shape, traits(storage_.format).code_type, device_),
                       scales);
    at::Tensor sums =
        kernel_output({row_count(layout_.shape), sizeof(kernels::RoundingSums)}, at::kByte, device_)
            .zero_();
    run_on(device_,
           kernels::RoundMerged{exact(), as_matrix(before_).view(), as_matrix(codes), stochastic_,
                                seed_, static_cast<kernels::RoundingSums*>(sums.data_ptr())});
    release_pages(base_.codes());
    return {Weight(codes.codes(), codes.scales(), layout_).to(base_.device()), std::move(sums)};
  }

 private:
  [[nodiscard]] Weight as_codes_see_it(const Weight& weight) const {
    return readable(weight.rotated(layout_.rotation));
  }

  void join_factors(const Recipe& recipe) {
    std::vector<at::Tensor> ups;
    std::vector<at::Tensor> downs;
    for (const auto& [edit, strength] : recipe.steps) {
      ups.push_back(edit->patch["up"].to(device_, at::kFloat).mul(strength * edit->patch.scale));
      downs.push_back(as_rows(edit->patch["down"]).to(device_, at::kFloat));
    }
    const std::int64_t columns = column_count(recipe.shape);
    up_ = at::cat(ups, 1).contiguous();
    down_ = at::constant_pad_nd(
                Weight(at::cat(downs)).rotated(layout_.rotation).decode(at::kFloat),
                {0, kernels::round_up(columns, kernels::MergedValues::kDownPadding) - columns})
                .contiguous();
  }

  [[nodiscard]] kernels::MergedValues exact() const {
    const kernels::MatrixView start = as_matrix(start_).view();
    if (!up_.defined()) return {start};
    return {start, up_.size(1), up_.const_data_ptr<float>(), down_.const_data_ptr<float>()};
  }

  Weight base_;
  at::Device device_;
  Quantization storage_;
  Layout layout_;
  std::uint32_t seed_;
  bool stochastic_;
  Weight before_, start_;
  at::Tensor up_, down_;
};

}  // namespace

Rounding parse_rounding(std::string_view text) {
  if (text == "nearest") return Rounding::kNearest;
  TORCH_CHECK_VALUE(text == "stochastic", "Unknown rounding '", text,
                    "'. Use stochastic or nearest.");
  return Rounding::kStochastic;
}

double MergeQuality::kept() const { return delta_energy == 0 ? 1 : overlap / delta_energy; }

double MergeQuality::noise() const {
  return delta_energy == 0 ? 0 : std::sqrt(error_energy / delta_energy);
}

std::string MergeQuality::text() const {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << 100 * kept()
       << "% of the delta was kept, and rounding added noise of " << std::setprecision(2) << noise()
       << " times its size";
  return text.str();
}

MergeQuality& MergeQuality::operator+=(const MergeQuality& other) {
  delta_energy += other.delta_energy;
  overlap += other.overlap;
  error_energy += other.error_energy;
  return *this;
}

MergedWeight merge(const Recipe& recipe, const std::string& name, const MergeOptions& options) {
  const Weight& base = recipe.base;
  TORCH_CHECK_VALUE(!base.device().is_meta(), name,
                    " has no values yet. Load the model before merging.");
  const Quantization storage = options.storage.value_or(writable_storage(base));
  if (recipe.is_bare()) return {options.storage ? quantize(base, storage) : base, {}};
  if (storage.format == Format::kF64)
    return {Weight(recipe.values(at::kDouble, base.device())), {}};

  const Merger merger(recipe, name, options);
  const auto [result, on_device] = merger.round(merger.choose_scales());
  const at::Tensor sums = on_device.cpu();
  MergeQuality quality;
  for (const kernels::RoundingSums& row :
       std::span(static_cast<const kernels::RoundingSums*>(sums.const_data_ptr()), sums.size(0))) {
    TORCH_CHECK_VALUE(row.peak <= traits(storage.format).largest_code * (1 + 1e-5),
                      "Merging gives ", name, " a value of ", row.peak, ", which ",
                      traits(storage.format).name,
                      " cannot hold. Lower the strength, or use a wider or a scaled format.");
    quality += {row.delta_energy, row.overlap, row.error_energy};
  }
  return {result, quality};
}

namespace {

MergeQuality merge_in_place(LiveWeight& weight, const std::string& name,
                            const MergeOptions& options) {
  weight.set_merged(nullptr);  // frees the stale one first
  const LazyWeight::Pointer base = weight.cell()->weight();
  if (weight.outline().is_bare()) {
    weight.set_merged(base);
    return {};
  }
  const MergedWeight result = merge(weight.recipe_over(base->values()), name, options);
  const auto merged = std::make_shared<LazyWeight>(
      base, outline(result.weight.layout(), result.weight.scaling()),
      [edits = weight.snapshot(), name, options, scales = result.weight.scales(),
       on_device = std::make_shared<DeviceCopy>()](const Weight& source) {
        if (!source.device().is_cpu()) edits->move_edits(source.device());
        // What has been measured and checked once need not be again.
        const Recipe recipe = edits->recipe_over(source);
        return source.format() == Format::kF64 ? merge(recipe, name, options).weight
                                               : Merger(recipe, name, options)
                                                     .round(on_device->of(scales, source.device()))
                                                     .first;
      });
  base->drop();  // it can be made again
  if (!merged->residence()) merged->keep(result.weight);
  weight.set_merged(merged);
  return result.quality;
}

}  // namespace

MergeQuality merge_all(const LiveWeights& weights, std::optional<Rounding> rounding,
                       const Progress& progress) {
  MergeQuality quality;
  std::int64_t done = 0;
  for (const auto& [name, weight] : weights) {
    if (!weight->merged()) quality += merge_in_place(*weight, name, {std::nullopt, rounding});
    if (progress) progress(++done, std::ssize(weights));
  }
  return quality;
}

}  // namespace flyweight
