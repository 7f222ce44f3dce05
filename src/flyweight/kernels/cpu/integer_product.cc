// Divides an int16 product among threads and caches.

#include "flyweight/kernels/cpu/integer_product.h"

#include <algorithm>
#include <atomic>

#include "flyweight/kernels/cpu/instruction_set.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/integer_product.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

using IntegerSum = SumOfProducts<IntegerProduct::Input>;

struct Range {
  int64_t first, count;
};

/// One thread's.
struct Workspace {
  WeightPanel panel;
  ExactColumns exact;
  bool winograd;
};

HWY_INLINE void add_outliers(const IntegerProduct::Outlier* outliers, int count,
                             const ExactColumns& exact, int64_t vectors, PanelSums& sums) {
  for (int64_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
    Floats sum = hn::Load(F32(), sums + lane);
    for (int i = 0; i < count; ++i) {
      const Floats weights = hn::Load(F32(), exact.values[outliers[i].column] + lane);
      sum = hn::MulAdd(splat(outliers[i].value), weights, sum);
    }
    hn::Store(sum, F32(), sums + lane);
  }
}

/// Adds one block of one panel of a term to `sums[token]`. False if it cannot be rounded.
bool multiply_panel(const IntegerSum::Term& term, Range tokens, int64_t first_row, int64_t block,
                    PanelPrefetcher next, Workspace& workspace, PanelSums* sums) {
  const IntegerProduct::Input& input = term.input;
  ExactColumns& exact = workspace.exact;
  exact.wanted = input.outlier_columns + block * kColumnMaskWords;
  // With few tokens most of the time goes to packing, so the fetching must overlap that too.
  PanelPrefetcher idle;
  constexpr int64_t kFewTokens = 128;
  if (!pack_panel(term.weight, first_row, block, workspace.panel, &exact,
                  tokens.count < kFewTokens ? next : idle))
    return false;

  const bool has_outliers = std::any_of(exact.wanted, exact.wanted + kColumnMaskWords,
                                        [](std::uint64_t bits) { return bits != 0; });
  const int64_t vectors = panel_vectors(term.weight.rows - first_row);
  const int64_t values = std::min(kBlockValues, term.weight.columns - block * kBlockValues);
  const int64_t rows_to_fetch = ceil_div(kPanelRows, ceil_div(tokens.count, kTileTokens));
  for_each_tile(tokens.count, [&](int64_t token, int64_t count) {
    const int64_t slot = block * input.tokens + tokens.first + token;
    next.advance(rows_to_fetch);
    tile_function(count, vectors, workspace.winograd)(input.words + slot * kBlockWords,
                                                      input.headers + slot, workspace.panel,
                                                      words_for(values), sums + token);
    for (int64_t t = 0; has_outliers && t < count; ++t) {
      if (const int outliers = input.headers[slot + t].outlier_count; outliers != 0) {
        add_outliers(input.outliers + (slot + t) * IntegerProduct::kMostOutliers, outliers, exact,
                     vectors, sums[token + t]);
      }
    }
  });
  return true;
}

/// Computes one rectangle of the output in `sums[panel][token]`, and stores it.
bool multiply_rectangle(const IntegerSum& sum, Range tokens, Range panels, Workspace& workspace,
                        PanelSums* sums) {
  const int64_t columns = sum.output.columns;
  const auto first_column = [&](int64_t p) { return (panels.first + p) * kPanelRows; };
  for (int64_t p = 0; p < panels.count; ++p) {
    PanelSums bias = {};
    if (sum.bias != nullptr) {
      std::copy_n(sum.bias + first_column(p), std::min(kPanelRows, columns - first_column(p)),
                  bias);
    }
    for (int64_t token = 0; token < tokens.count; ++token) {
      for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
        hn::Store(hn::LoadU(F32(), bias + lane), F32(), sums[p * tokens.count + token] + lane);
      }
    }
  }

  for (const IntegerSum::Term& term : sum.terms) {
    for (int64_t block = 0; block * kBlockValues < term.weight.columns; ++block) {
      for (int64_t p = 0; p < panels.count; ++p) {
        const bool last = p + 1 == panels.count;
        const PanelPrefetcher next(term.weight, first_column(last ? 0 : p + 1),
                                   last ? block + 1 : block);
        if (!multiply_panel(term, tokens, first_column(p), block, next, workspace,
                            sums + p * tokens.count)) {
          return false;
        }
      }
    }
  }

  with_codec(sum.output.encoding, [&]<class Codec>(Codec) {
    for (int64_t token = 0; token < tokens.count; ++token) {
      std::byte* row = sum.output.row(tokens.first + token);
      for (int64_t p = 0; p < panels.count; ++p) {
        for (int64_t lane = 0; lane < kPanelRows; lane += kLanes) {
          store_within<Codec>(hn::Load(F32(), sums[p * tokens.count + token] + lane), row,
                              first_column(p) + lane, columns);
        }
      }
    }
  });
  return true;
}

bool multiply_integers(const IntegerSum& sum, const ThreadPool& pool) {
  constexpr int64_t kProductsPerThread = 1 << 20;
  constexpr int64_t kTasksPerThread = 8;
  constexpr int64_t kMostRectangleColumns = 192;
  constexpr int64_t kLeastRectangleTokens = 64;
  const int64_t tokens = sum.output.rows;
  const int64_t panels = ceil_div(sum.output.columns, kPanelRows);
  const ThreadPool threads =
      pool.sized_for(tokens * sum.output.columns * sum.total_width(), kProductsPerThread);

  // Tall rectangles decode each weight once. Tokens are divided only if panels are too few to
  // keep every thread busy.
  const int64_t run_panels = std::clamp<int64_t>(panels / (threads.size * kTasksPerThread), 1,
                                                 kMostRectangleColumns / kPanelRows);
  // The last tasks have one panel each, so that threads finish together.
  const int64_t runs = std::max<int64_t>(0, panels / run_panels - threads.size);
  const int64_t across = runs + (panels - runs * run_panels);
  const int64_t wanted_down = across >= 4 * threads.size || across % threads.size == 0
                                  ? 1
                                  : ceil_div(std::min<int64_t>(4, across) * threads.size, across);
  const int64_t run_tokens =
      std::max(ceil_div(tokens, wanted_down), std::min(tokens, kLeastRectangleTokens));
  const int64_t down = ceil_div(tokens, run_tokens);

  Scratch scratch;
  auto* workspaces = scratch.take<Workspace>(threads.size);
  auto* sums = scratch.take<PanelSums>(threads.size * run_panels * run_tokens);
  for (int i = 0; i < threads.size; ++i)
    workspaces[i].winograd = current_instruction_set().winograd;
  std::atomic<bool> usable = true;
  threads.for_each(across * down, [&](int64_t task, int worker) {
    const int64_t token = task % down * run_tokens;
    const int64_t index = task / down;
    const Range run = index < runs ? Range{index * run_panels, run_panels}
                                   : Range{index + runs * (run_panels - 1), 1};
    if (!multiply_rectangle(sum, {token, std::min(run_tokens, tokens - token)}, run,
                            workspaces[worker], sums + worker * run_panels * run_tokens)) {
      usable = false;
    }
  });
  return usable;
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(multiply_integers);

bool IntegerProduct::multiply(const SumOfProducts<Input>& sum, const ThreadPool& pool) {
  return HWY_DYNAMIC_DISPATCH(multiply_integers)(sum, pool);
}

}  // namespace flyweight::kernels
#endif
