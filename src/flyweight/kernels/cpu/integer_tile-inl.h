// The innermost loop: a few tokens times one weight panel, in registers.

#if defined(FLYWEIGHT_INTEGER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLYWEIGHT_INTEGER_TILE_INL_H
#undef FLYWEIGHT_INTEGER_TILE_INL_H
#else
#define FLYWEIGHT_INTEGER_TILE_INL_H
#endif

#include <array>
#include <utility>

#include "flyweight/kernels/cpu/weight_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int kTileTokens = kLanes == 16 ? 7 : 5;
constexpr bool kHasWinograd = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

using PanelSums = float[kPanelRows];

HWY_INLINE Ints add_shorts(Ints a, Ints b) {
  return hn::BitCast(I32(), hn::Add(hn::BitCast(I16(), a), hn::BitCast(I16(), b)));
}

/// Adds one block's products, of kTokens tokens with the first kVectors of a panel, to `sums`.
///
/// Winograd's inner product, x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) − x₀x₁ − w₀w₁, replaces one of two
/// multiplications by two additions; the last terms belong to one row alone and are known from
/// packing. It is exact, since sums wrap and the result fits. Using it on two tokens of three
/// keeps two adders and two multipliers equally busy.
template <int kTokens, int kVectors, bool kWinograd>
void multiply_tile(const std::int32_t* HWY_RESTRICT input,
                   const IntegerProduct::BlockHeader* headers, const WeightPanel& panel,
                   int64_t word_count, PanelSums* HWY_RESTRICT sums) {
  constexpr auto uses_winograd = [](int token) { return kWinograd && token % 3 != 1; };
  Ints dots[kTokens][kVectors];
  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      dots[t][v] = uses_winograd(t)
                       ? hn::Sub(hn::Neg(hn::Load(I32(), panel.self_products + v * kLanes)),
                                 splat(headers[t].self_product))
                       : splat(0);
    }
  }

  constexpr int kStep = kWinograd ? 2 : 1;
  int64_t word = 0;
  do {
    __builtin_prefetch(input + kTokens * (kBlockWords + word));  // the next tile
    Ints weights[kStep][kVectors];
    HWY_UNROLL(2)
    for (int s = 0; s < kStep; ++s) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        weights[s][v] = hn::Load(I32(), panel.words[word + s] + v * kLanes);
      }
    }
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      const Ints first = splat(input[t * kBlockWords + word]);
      const Ints last = splat(input[t * kBlockWords + word + kStep - 1]);
      HWY_UNROLL(4)
      for (int v = kVectors - 1; v >= 0; --v) {
        if (uses_winograd(t)) {
          dots[t][v] = add_pair_products(dots[t][v], add_shorts(first, weights[kStep - 1][v]),
                                         add_shorts(last, weights[0][v]));
        } else {
          dots[t][v] = add_pair_products(dots[t][v], first, weights[0][v]);
          if (kWinograd) dots[t][v] = add_pair_products(dots[t][v], last, weights[kStep - 1][v]);
        }
      }
    }
    word += kStep;
  } while (word < word_count);

  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      float* sum = sums[t] + v * kLanes;
      const Floats dot =
          hn::Mul(hn::ConvertTo(F32(), dots[t][v]), hn::Load(F32(), panel.scales + v * kLanes));
      hn::Store(hn::MulAdd(dot, splat(headers[t].scale), hn::Load(F32(), sum)), F32(), sum);
    }
  }
}

template <bool kWinograd, int... kIndices>
constexpr auto tile_table(std::integer_sequence<int, kIndices...> /*one for each shape*/) {
  return std::array{
      &multiply_tile<kIndices % kTileTokens + 1, kIndices / kTileTokens + 1, kWinograd>...};
}

HWY_INLINE auto tile_function(int64_t tokens, int64_t vectors, bool winograd) {
  constexpr auto kShapes = std::make_integer_sequence<int, kTileTokens * kPanelVectors>();
  static constexpr std::array kTables{tile_table<false>(kShapes),
                                      tile_table<kHasWinograd>(kShapes)};
  return kTables[winograd ? 1 : 0][(vectors - 1) * kTileTokens + tokens - 1];
}

/// Calls `body(first_token, count)` for tiles that differ in size by one token at most, since a
/// last tile of one or two would run at half speed.
template <class Body>
HWY_INLINE void for_each_tile(int64_t tokens, const Body& body) {
  const int64_t tiles = ceil_div(tokens, kTileTokens);
  const int64_t small_tile = tokens / tiles;
  const int64_t large_tiles = tokens % tiles;
  for (int64_t tile = 0, token = 0; tile < tiles; ++tile) {
    const int64_t count = small_tile + (tile < large_tiles ? 1 : 0);
    body(token, count);
    token += count;
  }
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
