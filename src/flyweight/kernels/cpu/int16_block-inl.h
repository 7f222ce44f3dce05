// Rounding one block of a row to int16: the steps that inputs and weights share.

#if defined(FLYWEIGHT_INT16_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLYWEIGHT_INT16_BLOCK_INL_H
#undef FLYWEIGHT_INT16_BLOCK_INL_H
#else
#define FLYWEIGHT_INT16_BLOCK_INL_H
#endif

#include "flyweight/kernels/cpu/codec-inl.h"
#include "flyweight/kernels/cpu/integer_product.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

constexpr int64_t kBlockValues = IntegerProduct::kBlockValues;
constexpr int64_t kBlockWords = IntegerProduct::kBlockWords;
constexpr int64_t kColumnMaskWords = kBlockValues / 64;

/// The words that hold this many values: whole chunks.
constexpr int64_t words_for(int64_t values) { return round_up(values, kChunkValues) / 2; }

/// Each lane gains the two products of its int16 pairs. Sums wrap.
HWY_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  // Highway 1.0 does not use VNNI here, and GCC 12 copies the accumulator around the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // With Highway's Add, GCC 12 keeps each accumulator in two types, and spills.
  Ints rest = splat(0);
  const Ints products = hn::ReorderWidenMulAccumulate(I32(), hn::BitCast(I16(), a),
                                                      hn::BitCast(I16(), b), splat(0), rest);
  asm("vpaddd %1, %0, %0" : "+v"(sums.raw) : "v"(products.raw));
  return sums;
#else
  Ints rest = splat(0);
  const Ints products = hn::ReorderWidenMulAccumulate(I32(), hn::BitCast(I16(), a),
                                                      hn::BitCast(I16(), b), splat(0), rest);
  return hn::Add(sums, hn::RearrangeToOddPlusEven(products, rest));
#endif
}

/// Lane by lane, over a block.
struct Magnitudes {
  Floats peak;
  Floats energy;  ///< sum of squares
};

/// Decodes `count` values of a row, without their gain, and pads them to a whole chunk.
template <class Reader>
HWY_INLINE Magnitudes decode_block(const MatrixView& matrix, int64_t row, int64_t first,
                                   int64_t count, float* values) {
  Floats peak = splat(0.0F);
  Floats low_energy = splat(0.0F);
  Floats high_energy = splat(0.0F);
  for_each_chunk<Reader>(matrix, row, first, count, [&](int64_t offset, const Chunk& chunk) {
    hn::Store(chunk.low, F32(), values + offset);
    hn::Store(chunk.high, F32(), values + offset + kLanes);
    peak = hn::Max(peak, hn::Max(hn::Abs(chunk.low), hn::Abs(chunk.high)));
    low_energy = hn::MulAdd(chunk.low, chunk.low, low_energy);
    high_energy = hn::MulAdd(chunk.high, chunk.high, high_energy);
  });
  return {peak, hn::Add(low_energy, high_energy)};
}

/// The value of one int16 step, for a block in each lane. NaN where the block cannot be rounded:
/// it is not finite, or its squares leave the range of f32.
HWY_INLINE Floats int16_step(const Magnitudes& block) {
  constexpr float kLargestNorm = 46320;  // √2³¹, less what rounding can add
  constexpr float kLargestCode = 16383;  // so that an input plus a weight fits in int16
  const Floats step = hn::Max(hn::Mul(hn::Sqrt(block.energy), splat(1 / kLargestNorm)),
                              hn::Mul(block.peak, splat(1 / kLargestCode)));
  const auto zero = hn::Eq(block.peak, splat(0.0F));
  const auto usable = hn::And(hn::Lt(block.energy, splat(0x1p120F)),
                              hn::Or(zero, hn::Gt(block.peak, splat(0x1p-60F))));
  return hn::IfThenElse(usable, hn::IfThenElse(zero, splat(1.0F), step),
                        floats_of(splat(0x7FC00000)));
}

/// `int16_step` for the one block that all lanes describe together.
HWY_INLINE float step_of(const Magnitudes& lanes) {
  return hn::GetLane(
      int16_step({hn::MaxOfLanes(F32(), lanes.peak), hn::SumOfLanes(F32(), lanes.energy)}));
}

/// Word i of a chunk pairs its values i and i + kLanes: any pairing serves, as long as inputs and
/// weights agree.
HWY_INLINE Ints round_to_words(const float* low, const float* high, Floats inverse_step) {
  const Floats anchor = splat(0x1.8p23F);  // adding it leaves the rounded integer in the low bits
  const Ints low_bits = bits_of(hn::MulAdd(hn::Load(F32(), low), inverse_step, anchor));
  const Ints high_bits = bits_of(hn::MulAdd(hn::Load(F32(), high), inverse_step, anchor));
  return hn::OrAnd(hn::ShiftLeft<16>(high_bits), low_bits, splat(0xFFFF));
}

/// Rounds one block of an input row, and returns its self product.
HWY_INLINE std::int32_t round_input_block(const float* values, int64_t count, float step,
                                          std::int32_t* words) {
  const Floats inverse_step = splat(1 / step);
  Ints self_products = splat(0);
  for (int64_t offset = 0; offset < count; offset += kChunkValues) {
    const Ints pairs = round_to_words(values + offset, values + offset + kLanes, inverse_step);
    hn::Store(pairs, I32(), words + offset / 2);
    self_products = add_pair_products(self_products, pairs, hn::Reverse2(I32(), pairs));
  }
  // Lanes 2i and 2i + 1 hold the same product.
  return hn::GetLane(hn::SumOfLanes(I32(), hn::OddEven(splat(0), self_products)));
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
