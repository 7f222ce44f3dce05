#include "flyweight/kernels/cpu/linear.h"

#include <vector>

#include "flyweight/kernels/cpu/float_product.h"
#include "flyweight/kernels/cpu/integer_product.h"

namespace flyweight::kernels {
namespace {

/// Below these sizes, packing weights to int16 costs more than the faster products save.
constexpr std::int64_t kIntegerMinTokens = 9;
constexpr std::int64_t kIntegerMinWidth = 64;

bool suits_integer_product(const MatrixView& input) {
  // int16 rounding is as large as f16's own, so it would make f16 results worse than PyTorch's.
  return input.rows >= kIntegerMinTokens && input.columns >= kIntegerMinWidth &&
         input.encoding != Encoding::kF16;
}

/// Whether Product could compute the problem. If not, the output is unspecified.
template <class Product>
bool compute(const LinearProblem& problem, const ThreadPool& pool) {
  using Term = SumOfProducts<typename Product::Input>::Term;
  Scratch scratch;
  // The rotation is its own inverse, so the input can take it in place of the larger weight.
  MatrixView weight = problem.weight;
  MatrixView rotated = problem.input;
  std::swap(rotated.rotation, weight.rotation);
  auto input = Product::prepare(rotated, scratch, pool);
  if (!input) return false;

  std::vector<Term> terms{{*input, weight}};
  for (const auto& [other, shift] : problem.shifted) terms.push_back({input->from(shift), other});
  if (rotated.rotation != 1 && !problem.low_rank.empty()) {
    input = Product::prepare(problem.input, scratch, pool);
    if (!input) return false;
  }
  for (const LowRankView& low_rank : problem.low_rank) {
    const std::int64_t tokens = problem.input.rows;
    const std::int64_t rank = low_rank.down.rows;
    if (rank == 0) continue;
    const std::int64_t stride_bytes = rank * std::int64_t{sizeof(float)};
    const MutableMatrix hidden{scratch.take<std::byte>(tokens * stride_bytes), Encoding::kF32,
                               tokens, rank, stride_bytes};
    const Term down{*input, low_rank.down};
    if (!Product::multiply({{&down, 1}, nullptr, hidden}, pool)) return false;

    MatrixView scaled = hidden.view();
    scaled.scales = &low_rank.scale;
    const auto prepared = Product::prepare(scaled, scratch, pool);
    if (!prepared) return false;
    terms.push_back({*prepared, low_rank.up});
  }
  return Product::multiply({terms, problem.bias, problem.output}, pool);
}

/// Calls `body` on equal runs of at most `most_tokens` tokens, which bounds scratch memory.
template <class Body>
void for_each_run(const LinearProblem& problem, std::int64_t most_tokens, const Body& body) {
  const std::int64_t tokens = problem.output.rows;
  const std::int64_t run_tokens = ceil_div(tokens, ceil_div(tokens, most_tokens));
  for (std::int64_t first = 0; first < tokens; first += run_tokens) {
    const std::int64_t count = std::min(run_tokens, tokens - first);
    LinearProblem run = problem;
    run.input = problem.input.slice(first, count + problem.input.rows - tokens);
    run.output = problem.output.slice(first, count);
    body(run);
  }
}

}  // namespace

void linear(const LinearProblem& problem, const ThreadPool& pool) {
  if (problem.output.rows == 0 || problem.output.columns == 0) return;
  for_each_run(problem, IntegerProduct::kMostTokens, [&](const LinearProblem& run) {
    if (suits_integer_product(run.input) && compute<IntegerProduct>(run, pool)) return;
    for_each_run(run, FloatProduct::kMostTokens,
                 [&](const LinearProblem& part) { compute<FloatProduct>(part, pool); });
  });
}

}  // namespace flyweight::kernels
