#include "flyweight/kernels/cpu/convert.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

template <class From, class To>
HWY_NOINLINE void convert_codes(const MatrixView& source, int64_t row, std::byte* target,
                                float divisor, Overflow overflow) {
  const int64_t columns = source.columns;
  const float gain = gain_of<From>(source, row);
  const auto rescale = [&](Floats values) {
    values = hn::Mul(values, splat(gain));
    if (divisor != 1) values = hn::Div(values, splat(divisor));
    return To::kBytes > 1 && overflow == Overflow::kSaturate ? saturate(values, To::kLargest)
                                                             : values;
  };
  for_each_chunk<From>(source, row, 0, columns, [&](int64_t column, const Chunk& chunk) {
    store_within<To>(rescale(chunk.low), target, column, columns);
    store_within<To>(rescale(chunk.high), target, column + kLanes, columns);
  });
}

void convert_row(const MatrixView& source, const MutableMatrix& target, int64_t row,
                 Overflow overflow) {
  with_reader(source, [&]<class From>(From) {
    with_codec(target.encoding, [&]<class To>(To) {
      convert_codes<From, To>(source, row, target.row(row), target.scale(row), overflow);
    });
  });
}

void measure_row(const MatrixView& source, int64_t row, RowExtent& extent) {
  with_reader(source, [&]<class Codec>(Codec) {
    // Magnitudes order as their bits do, with infinity and then NaN on top.
    const Ints infinity = splat(0x7F800000);
    Ints finite = splat(0);
    Ints any = splat(0);
    const auto observe = [&](Floats values) {
      const Ints bits = bits_of(hn::Abs(values));
      any = hn::Max(any, bits);
      finite = hn::Max(finite, hn::IfThenElseZero(hn::Lt(bits, infinity), bits));
    };
    for_each_chunk<Codec>(source, row, 0, source.columns, [&](int64_t, const Chunk& chunk) {
      observe(chunk.low);
      observe(chunk.high);
    });
    const float gain = std::abs(gain_of<Codec>(source, row));
    extent.has_nan = std::isnan(gain) || !hn::AllFalse(I32(), hn::Gt(any, infinity));
    extent.has_infinity = !hn::AllFalse(I32(), hn::Eq(any, infinity));
    extent.finite_peak = std::isnan(gain) ? 0 : max_of(floats_of(finite)) * gain;
  });
}

void compare_row(const MatrixView& a, const MatrixView& b, int64_t row, RowDifference& difference) {
  HWY_ALIGN float values[Packed::kRunValues];
  Floats energy = splat(0.0F);
  Floats difference_energy = splat(0.0F);
  for (int64_t first = 0; first < a.columns; first += Packed::kRunValues) {
    const int64_t count = std::min(Packed::kRunValues, a.columns - first);
    unpack(b, row, first, count, values);
    with_reader(a, [&]<class Reader>(Reader) {
      const Floats gain = splat(gain_of<Reader>(a, row));
      for_each_chunk<Reader>(a, row, first, count, [&](int64_t offset, const Chunk& chunk) {
        const Floats low = hn::Mul(chunk.low, gain);
        const Floats high = hn::Mul(chunk.high, gain);
        const Floats low_error = hn::Sub(low, hn::Load(F32(), values + offset));
        const Floats high_error = hn::Sub(high, hn::Load(F32(), values + offset + kLanes));
        energy = hn::Add(energy, hn::MulAdd(low, low, hn::Mul(high, high)));
        difference_energy = hn::Add(
            difference_energy, hn::MulAdd(low_error, low_error, hn::Mul(high_error, high_error)));
      });
    });
  }
  difference = {sum_of(energy), sum_of(difference_energy)};
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(convert_row);
HWY_EXPORT(measure_row);
HWY_EXPORT(compare_row);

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

void compare_rows(const MatrixView& a, const MatrixView& b, RowDifference* differences,
                  const ThreadPool& pool) {
  pool.for_each_row(a.rows, a.columns, [&](std::int64_t row, int) {
    HWY_DYNAMIC_DISPATCH(compare_row)(a, b, row, differences[row]);
  });
}

}  // namespace flyweight::kernels
#endif
