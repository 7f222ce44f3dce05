#include "flyweight/kernels/cpu/convert.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

template <class From, class To>
HWY_NOINLINE void convert_codes(const std::byte* source, float gain, std::byte* target,
                                float divisor, int64_t columns, Overflow overflow) {
  const auto rescale = [&](Floats values) {
    values = hn::Mul(values, splat(gain * From::kGain));
    if (divisor != 1) values = hn::Div(values, splat(divisor));
    return To::kBytes > 1 && overflow == Overflow::kSaturate ? saturate(values, To::kLargest)
                                                             : values;
  };
  for_each_chunk<From>(source, 0, columns, [&](int64_t column, const Chunk& chunk) {
    store_within<To>(rescale(chunk.low), target, column, columns);
    store_within<To>(rescale(chunk.high), target, column + kLanes, columns);
  });
}

void convert_row(const MatrixView& source, const MutableMatrix& target, int64_t row,
                 Overflow overflow) {
  with_codec(source.encoding, [&]<class From>(From) {
    with_codec(target.encoding, [&]<class To>(To) {
      convert_codes<From, To>(source.row(row), source.scale(row), target.row(row),
                              target.scale(row), source.columns, overflow);
    });
  });
}

void measure_row(const MatrixView& source, int64_t row, RowExtent& extent) {
  with_codec(source.encoding, [&]<class Codec>(Codec) {
    // Magnitudes order as their bits do, with infinity and then NaN on top.
    const Ints infinity = splat(0x7F800000);
    Ints finite = splat(0);
    Ints any = splat(0);
    const auto observe = [&](Floats values) {
      const Ints bits = bits_of(hn::Abs(values));
      any = hn::Max(any, bits);
      finite = hn::Max(finite, hn::IfThenElseZero(hn::Lt(bits, infinity), bits));
    };
    for_each_chunk<Codec>(source.row(row), 0, source.columns, [&](int64_t, const Chunk& chunk) {
      observe(chunk.low);
      observe(chunk.high);
    });
    const float gain = std::abs(source.scale(row)) * Codec::kGain;
    extent.has_nan = std::isnan(gain) || !hn::AllFalse(I32(), hn::Gt(any, infinity));
    extent.has_infinity = !hn::AllFalse(I32(), hn::Eq(any, infinity));
    extent.finite_peak = std::isnan(gain) ? 0 : max_of(floats_of(finite)) * gain;
  });
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(convert_row);
HWY_EXPORT(measure_row);

void convert(const MatrixView& source, const MutableMatrix& target, const ThreadPool& pool,
             Overflow overflow) {
  pool.for_each_row(source.rows, source.columns, [&](std::int64_t row, int) {
    HWY_DYNAMIC_DISPATCH(convert_row)(source, target, row, overflow);
  });
}

void measure_rows(const MatrixView& source, RowExtent* extents, const ThreadPool& pool) {
  pool.for_each_row(source.rows, source.columns, [&](std::int64_t row, int) {
    HWY_DYNAMIC_DISPATCH(measure_row)(source, row, extents[row]);
  });
}

}  // namespace flyweight::kernels
#endif
