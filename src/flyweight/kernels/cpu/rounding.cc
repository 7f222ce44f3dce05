#include "flyweight/kernels/cpu/rounding.h"

#include <algorithm>
#include <cmath>

#include "flyweight/kernels/random_bits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/rounding.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int64_t kRunValues = 512;

/// `random_fraction` for kLanes columns.
HWY_INLINE Floats random_fractions(std::uint32_t key_of_row, int64_t column) {
  const hn::RebindToUnsigned<F32> u32;
  auto bits =
      hn::Add(hn::Iota(u32, 0), hn::Set(u32, key_of_row + static_cast<std::uint32_t>(column)));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(u32, kMixFirst));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<15>(bits)), hn::Set(u32, kMixSecond));
  const Floats whole =
      hn::ConvertTo(F32(), hn::BitCast(I32(), hn::ShiftRight<32 - kRandomBits>(bits)));
  return hn::Mul(hn::Add(whole, splat(0.5F)), splat(1.0F / (1 << kRandomBits)));
}

/// Moves each value to one of its two neighbours on the grid, the nearer the likelier.
template <class Codec>
HWY_INLINE Floats round_at_random(Floats values, Floats fractions) {
  const Floats magnitude = hn::Abs(values);
  const Floats binade = floats_of(hn::And(bits_of(magnitude), splat(0x7F800000)));
  const Floats step =
      hn::Max(hn::Mul(binade, splat(Codec::kRelativeStep)), splat(Codec::kLeastStep));
  const Floats inverse_step =
      floats_of(hn::Sub(splat(254 << 23), bits_of(step)));  // a power of two
  const Floats steps = hn::Floor(hn::Add(hn::Mul(magnitude, inverse_step), fractions));
  return hn::CopySign(hn::Mul(steps, step), values);
}

template <class Codec>
HWY_NOINLINE void decode_run(const MatrixView& matrix, int64_t row, int64_t first, int64_t count,
                             float* values) {
  const Floats gain = splat(matrix.scale(row) * Codec::kGain);
  for_each_chunk<Codec>(matrix.row(row), first, count, [&](int64_t offset, const Chunk& chunk) {
    hn::Store(hn::Mul(chunk.low, gain), F32(), values + offset);
    hn::Store(hn::Mul(chunk.high, gain), F32(), values + offset + kLanes);
  });
}

template <class Codec>
void round_row_to(const RoundingProblem& problem, int64_t row) {
  const int64_t columns = problem.exact.columns;
  const std::uint32_t key = row_key(problem.seed, problem.first_row + row);
  const Floats scale = splat(problem.rounded.scale(row));
  const bool stochastic = problem.stochastic && Codec::kBytes < 4;
  Ints peak = splat(0);
  Floats delta_energy = splat(0.0F);
  Floats overlap = splat(0.0F);
  Floats error_energy = splat(0.0F);
  HWY_ALIGN float exact[kRunValues];
  HWY_ALIGN float base[kRunValues];
  HWY_ALIGN float rounded[kRunValues];
  for (int64_t first = 0; first < columns; first += kRunValues) {
    const int64_t count = std::min(kRunValues, columns - first);
    decode_run<F32Codec>(problem.exact, row, first, count, exact);
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats codes = hn::Div(hn::Load(F32(), exact + i), scale);
      peak = hn::Max(peak, bits_of(hn::Abs(codes)));
      if (stochastic) codes = round_at_random<Codec>(codes, random_fractions(key, first + i));
      store_within<Codec>(codes, problem.rounded.row(row), first + i, columns);
    }
    decode_run<Codec>(problem.rounded.view(), row, first, count, rounded);
    with_codec(problem.base.encoding, [&]<class BaseCodec>(BaseCodec) {
      decode_run<BaseCodec>(problem.base, row, first, count, base);
    });
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats delta = hn::Sub(hn::Load(F32(), exact + i), hn::Load(F32(), base + i));
      const Floats error = hn::Sub(hn::Load(F32(), rounded + i), hn::Load(F32(), exact + i));
      delta_energy = hn::MulAdd(delta, delta, delta_energy);
      overlap = hn::MulAdd(hn::Add(delta, error), delta, overlap);
      error_energy = hn::MulAdd(error, error, error_energy);
    }
  }
  problem.sums[row] = {sum_of(delta_energy), sum_of(overlap), sum_of(error_energy),
                       hn::GetLane(floats_of(hn::MaxOfLanes(I32(), peak)))};
}

void round_row(const RoundingProblem& problem, int64_t row) {
  with_codec(problem.rounded.encoding,
             [&]<class Codec>(Codec) { round_row_to<Codec>(problem, row); });
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(round_row);

void round_merged(const RoundingProblem& problem, const ThreadPool& pool) {
  pool.for_each_row(problem.exact.rows, problem.exact.columns,
                    [&](std::int64_t row, int) { HWY_DYNAMIC_DISPATCH(round_row)(problem, row); });
}

}  // namespace flyweight::kernels
#endif
