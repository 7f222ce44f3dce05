#include "flyweight/adapters/merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <iomanip>
#include <sstream>

#include "flyweight/io/mapping.h"
#include "flyweight/kernels/cpu/rounding.h"
#include "flyweight/quant/kernel_bridge.h"

namespace flyweight {
namespace {

/// FNV-1a.
std::uint32_t seed_of(const std::string& name) {
  std::uint32_t hash = 2166136261U;
  for (const unsigned char c : name) hash = (hash ^ c) * 16777619U;
  return hash;
}

kernels::MatrixView view_of(const Weight& weight) { return as_matrix(weight).view(); }

/// A recipe's values as the kernels take them: LoRAs as factors, and anything else summed first.
class ExactValues {
 public:
  /// `base` is the recipe's, readable and as wide as the recipe.
  ExactValues(const Recipe& recipe, const Weight& base, std::int32_t rotation)
      : start_(recipe.is_row_local()
                   ? base
                   : readable(Weight(recipe.values(at::kFloat, at::kCPU)).rotated(rotation))) {
    if (!recipe.is_row_local()) return;
    std::vector<at::Tensor> ups;
    std::vector<at::Tensor> downs;
    for (const auto& [edit, strength] : recipe.steps) {
      ups.push_back(edit->patch["up"].to(at::kCPU, at::kFloat).mul(strength * edit->patch.scale));
      downs.push_back(as_rows(edit->patch["down"]).to(at::kCPU, at::kFloat));
    }
    const std::int64_t columns = column_count(recipe.shape);
    up_ = at::cat(ups, 1).contiguous();
    down_ = at::constant_pad_nd(
                Weight(at::cat(downs)).rotated(rotation).decode(at::kFloat),
                {0, kernels::round_up(columns, kernels::MergedValues::kDownPadding) - columns})
                .contiguous();
  }

  [[nodiscard]] kernels::MergedValues view() const {
    if (!up_.defined()) return {view_of(start_)};
    return {view_of(start_), up_.size(1), up_.const_data_ptr<float>(),
            down_.const_data_ptr<float>()};
  }

 private:
  Weight start_;
  at::Tensor up_;
  at::Tensor down_;
};

at::Tensor scales_for(const kernels::MergedValues& exact, const Weight& base,
                      Quantization storage) {
  if (storage.scaling == Scaling::kNone) return {};
  at::Tensor peaks = kernel_output({exact.start.rows}, at::kFloat).zero_();
  kernels::measure_merged(exact, peaks.data_ptr<float>(), torch_threads());
  if (storage.scaling == Scaling::kTensor) peaks = peaks.amax();
  at::Tensor fresh = scales_for_peaks(peaks, storage.format);
  if (base.format() != storage.format || base.scaling() != storage.scaling) return fresh;
  const at::Tensor stored = base.scales().cpu();
  const at::Tensor fill = peaks.div(stored.abs().mul(traits(storage.format).largest_code));
  // The slack is for the largest weight itself, which decodes and encodes with an ulp of error.
  const at::Tensor fits = fill.le(1 + 1e-6);
  // Zeros are stored with a scale of one, which would be far too coarse for what is added to them.
  const at::Tensor placeholder = stored.eq(1).logical_and_(fill.lt(0.1));
  return at::where(fits.logical_and(placeholder.logical_not()), stored, fresh);
}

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
  const bool no_finer =
      traits(storage.format).precision_bits <= traits(base.format()).precision_bits;
  const bool stochastic = options.rounding ? options.rounding == Rounding::kStochastic : no_finer;

  const Layout layout = base.layout().as(storage.format).with_shape(recipe.shape);
  const Weight before = readable(
      (base.shape() == recipe.shape ? base.to(at::kCPU) : Weight(recipe.base_values(at::kCPU)))
          .rotated(layout.rotation));
  const ExactValues exact(recipe, before, layout.rotation);
  const Weight result(weight_storage(recipe.shape, traits(storage.format).code_type),
                      scales_for(exact.view(), base, storage));
  std::vector<kernels::RoundingSums> sums(row_count(recipe.shape));
  kernels::round_merged(
      {exact.view(), view_of(before), as_matrix(result), stochastic, seed_of(name), sums.data()},
      torch_threads());
  release_pages(base.codes());

  MergeQuality quality;
  for (const kernels::RoundingSums& row : sums) {
    TORCH_CHECK_VALUE(row.peak <= traits(storage.format).largest_code * (1 + 1e-5),
                      "Merging gives ", name, " a value of ", row.peak, ", which ",
                      traits(storage.format).name,
                      " cannot hold. Lower the strength, or use a wider or a scaled format.");
    quality += {row.delta_energy, row.overlap, row.error_energy};
  }
  return {Weight(result.codes(), result.scales(), layout).to(base.device()), quality};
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
      [edits = weight.snapshot(), name, options](const Weight& source) {
        return merge(edits->recipe_over(source), name, options).weight;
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
