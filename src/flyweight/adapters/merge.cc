#include "flyweight/adapters/merge.h"

#include <ATen/ops/cat.h>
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

/// A recipe in runs of rows small enough to stay in cache, or whole if its rows depend on each
/// other. A whole one is computed once, however often it is visited.
class RowRuns {
 public:
  explicit RowRuns(const Recipe& recipe) : recipe_(recipe) {
    constexpr std::int64_t kValuesPerThread = 1 << 17;
    const std::int64_t values = kValuesPerThread * std::max(2, torch_threads().size);
    run_rows_ = kernels::ceil_div(values, std::max<std::int64_t>(1, column_count(recipe.shape)));
    if (!recipe.is_row_local()) whole_ = recipe.values(at::kFloat, at::kCPU);
  }

  /// Calls `body(first_row, merged values, base)`.
  template <class Body>
  void for_each(const Body& body) const {
    const std::int64_t rows = row_count(recipe_.shape);
    const bool widened = recipe_.base.shape() != recipe_.shape;
    const Weight base = widened ? Weight(recipe_.base_values(at::kCPU)) : recipe_.base.to(at::kCPU);
    if (whole_.defined()) return body(0, Weight(whole_), base);
    for (std::int64_t first = 0; first < rows; first += run_rows_) {
      const std::int64_t count = std::min(run_rows_, rows - first);
      body(first, Weight(recipe_.slice_rows(first, count).values(at::kFloat, at::kCPU)),
           base.slice_rows(first, count));
    }
  }

 private:
  const Recipe& recipe_;
  std::int64_t run_rows_;
  at::Tensor whole_;
};

at::Tensor scales_for(const RowRuns& runs, const Weight& base, Quantization storage) {
  if (storage.scaling == Scaling::kNone) return {};
  std::vector<at::Tensor> parts;
  runs.for_each([&](std::int64_t, const Weight& values, const Weight&) {
    parts.push_back(
        choose_scales(values, Quantization(storage.format, Scaling::kRow), /*for_zeros=*/0));
  });
  at::Tensor needed = at::cat(parts);
  if (storage.scaling == Scaling::kTensor) needed = needed.amax();
  if (base.format() != storage.format || base.scaling() != storage.scaling) {
    return needed.masked_fill_(needed.eq(0), 1);
  }
  // The slack is for the largest weight itself, which decodes and encodes with an ulp of error.
  const at::Tensor stored = base.scales().cpu();
  return at::where(needed.le(stored.abs().mul(1 + 1e-6)).logical_and_(stored.ne(0)), stored,
                   needed.masked_fill(needed.eq(0), 1));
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
  const bool scaled_codes = traits(base.format()).quantized();
  const Quantization storage = options.storage.value_or(
      Quantization(base.format(), scaled_codes ? base.scaling() : Scaling::kNone));
  if (recipe.is_bare()) return {options.storage ? quantize(base, storage) : base, {}};
  if (storage.format == Format::kF64)
    return {Weight(recipe.values(at::kDouble, base.device())), {}};
  const bool no_finer =
      traits(storage.format).precision_bits <= traits(base.format()).precision_bits;
  const bool stochastic = options.rounding ? options.rounding == Rounding::kStochastic : no_finer;

  const RowRuns runs(recipe);
  const Weight result(kernel_output(recipe.shape, traits(storage.format).code_type),
                      scales_for(runs, base, storage));
  const kernels::MutableMatrix codes = as_matrix(result.codes(), result.scales());
  std::vector<kernels::RoundingSums> sums(codes.rows);
  runs.for_each([&](std::int64_t first, const Weight& values, const Weight& before) {
    const Weight readable =
        kernels_can_read(before.codes()) ? before : Weight(before.decode(at::kFloat));
    const kernels::MatrixView exact = as_matrix(values.codes()).view();
    kernels::round_merged(
        {exact, as_matrix(readable.codes(), readable.scales()).view(),
         codes.slice(first, exact.rows), stochastic, seed_of(name), first, &sums[first]},
        torch_threads());
  });
  release_pages(base.codes());

  MergeQuality quality;
  for (const kernels::RoundingSums& row : sums) {
    TORCH_CHECK_VALUE(row.peak <= traits(storage.format).largest_code * (1 + 1e-5),
                      "Merging gives ", name, " a value of ", row.peak, ", which ",
                      traits(storage.format).name,
                      " cannot hold. Lower the strength, or use a wider or a scaled format.");
    quality += {row.delta_energy, row.overlap, row.error_energy};
  }
  return {result.to(base.device()), quality};
}

MergeQuality merge_all(const LiveWeights& weights, std::optional<Rounding> rounding,
                       const Progress& progress) {
  MergeQuality quality;
  std::int64_t done = 0;
  for (const auto& [name, weight] : weights) {
    if (!weight->merged()) {
      weight->set_merged(std::nullopt);  // frees the stale one first
      const MergedWeight result = merge(weight->unmerged_recipe(), name, {std::nullopt, rounding});
      weight->set_merged(result.weight);
      quality += result.quality;
    }
    if (progress) progress(++done, std::ssize(weights));
  }
  return quality;
}

}  // namespace flyweight
