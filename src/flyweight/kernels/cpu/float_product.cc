#include "flyweight/kernels/cpu/float_product.h"

#include <algorithm>
#include <array>
#include <utility>

#include "flyweight/kernels/cpu/convert.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flyweight/kernels/cpu/float_product.cc"
#include <hwy/foreach_target.h>

#include "flyweight/kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flyweight::kernels::HWY_NAMESPACE {

// A tile of sums that fills the registers: 32 of them with 512-bit vectors, else 16.
constexpr int kDotRows = kLanes == 16 ? 4 : 2;
constexpr int kDotTokens = kLanes == 16 ? 5 : 4;

/// Adds the products of kTokens inputs with kDotRows weight rows to `sums[token][row]`.
template <class Codec, int kTokens>
void add_dots(const float* input, int64_t input_stride, const MatrixView& weight, int64_t first_row,
              float* sums, int64_t sums_stride) {
  std::array<int64_t, kDotRows> index;
  std::array<const std::byte*, kDotRows> rows;
  Floats dots[kDotRows][kTokens];
  HWY_UNROLL(8)
  for (int r = 0; r < kDotRows; ++r) {
    index[r] = std::min(first_row + r, weight.rows - 1);  // past the end, repeat the last row
    rows[r] = weight.row(index[r]);
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) dots[r][t] = splat(0.0F);
  }
  const auto accumulate = [&](int64_t column, const auto& load) __attribute__((always_inline)) {
    Chunk chunks[kDotRows];
    HWY_UNROLL(8)
    for (int r = 0; r < kDotRows; ++r) chunks[r] = load(rows[r] + column * Codec::kBytes);
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      const Floats low = hn::Load(F32(), input + t * input_stride + column);
      const Floats high = hn::Load(F32(), input + t * input_stride + column + kLanes);
      HWY_UNROLL(8)
      for (int r = 0; r < kDotRows; ++r) {
        dots[r][t] = hn::MulAdd(chunks[r].high, high, hn::MulAdd(chunks[r].low, low, dots[r][t]));
      }
    }
  };
  const int64_t partial = weight.columns % kChunkValues;
  const int64_t whole = weight.columns - partial;
  if (partial != 0) {
    accumulate(whole, [&](const std::byte* data) { return load_partial<Codec>(data, partial); });
  }
  const bool has_next_tile = first_row + kDotRows < weight.rows;
  const int64_t next_tile_bytes = kDotRows * weight.row_stride_bytes;
  for (int64_t column = 0; column < whole; column += kChunkValues) {
    accumulate(column, [&](const std::byte* data) {
      if (has_next_tile) __builtin_prefetch(data + next_tile_bytes, 0, 2);
      return Codec::load(data);
    });
  }
  HWY_UNROLL(8)
  for (int r = 0; r < kDotRows; ++r) {
    const float gain = weight.scale(index[r]) * Codec::kGain;
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) sums[t * sums_stride + r] += gain * sum_of(dots[r][t]);
  }
}

template <class Codec, int... kIndices>
constexpr auto dot_table(std::integer_sequence<int, kIndices...> /*tokens less one*/) {
  return std::array{&add_dots<Codec, kIndices + 1>...};
}

/// Adds the products of every token with kDotRows weight rows to `sums[token][row]`.
template <class Codec>
HWY_INLINE void add_rows(const FloatProduct::Input& input, int64_t tokens, const MatrixView& weight,
                         int64_t first_row, float* sums) {
  static constexpr auto kTable = dot_table<Codec>(std::make_integer_sequence<int, kDotTokens>());
  const int64_t tile_tokens = ceil_div(tokens, ceil_div(tokens, kDotTokens));
  for (int64_t token = 0; token < tokens; token += tile_tokens) {
    kTable[std::min(tile_tokens, tokens - token) - 1](input.values + token * input.stride,
                                                      input.stride, weight, first_row,
                                                      sums + token * kLanes, kLanes);
  }
}

/// For several tokens, a packed weight passes through the first-level cache in f32.
template <>
HWY_INLINE void add_rows<Packed>(const FloatProduct::Input& input, int64_t tokens,
                                 const MatrixView& weight, int64_t first_row, float* sums) {
  HWY_ALIGN float values[kDotRows][Packed::kRunValues + kLanes];
  const int64_t rows = std::min<int64_t>(kDotRows, weight.rows - first_row);
  if (tokens == 1 && has_blocks(weight.encoding) && weight.rotation == 1) {
    for (int64_t r = 0; r < rows; ++r) sums[r] += dot_blocks(weight, first_row + r, input.values);
    return;
  }
  for (int64_t first = 0; first < weight.columns; first += Packed::kRunValues) {
    const int64_t count = std::min(Packed::kRunValues, weight.columns - first);
    const int64_t first_byte = bytes_for(weight.encoding, first);
    const int64_t end_byte = bytes_for(weight.encoding, first + count);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t byte = first_byte; byte < end_byte; byte += 64) {
        __builtin_prefetch(weight.row(first_row + r + kDotRows) + byte, 0, 2);
      }
      unpack(weight, first_row + r, first, count, values[r]);
    }
    const MatrixView run{reinterpret_cast<const std::byte*>(values), Encoding::kF32, rows, count,
                         sizeof(values[0])};
    add_rows<F32Codec>({input.values + first, input.stride}, tokens, run, 0, sums);
  }
}

/// Computes output columns `first` to `end` for every token.
void multiply_columns(const SumOfProducts<FloatProduct::Input>& sum, int64_t first, int64_t end) {
  const int64_t tokens = sum.output.rows;
  for (int64_t column = first; column < end; column += kLanes) {
    const int64_t count = std::min(kLanes, end - column);
    HWY_ALIGN float sums[FloatProduct::kMostTokens][kLanes];
    for (int64_t token = 0; token < tokens; ++token) {
      hn::Store(splat(0.0F), F32(), sums[token]);
      if (sum.bias != nullptr) std::copy_n(sum.bias + column, count, sums[token]);
    }
    for (const auto& [input, weight] : sum.terms) {
      with_reader(weight, [&, &input = input, &weight = weight]<class Reader>(Reader) {
        for (int64_t row = 0; row < count; row += kDotRows) {
          add_rows<Reader>(input, tokens, weight, column + row, &sums[0][row]);
        }
      });
    }
    with_codec(sum.output.encoding, [&]<class Codec>(Codec) {
      for (int64_t token = 0; token < tokens; ++token) {
        store_within<Codec>(hn::Load(F32(), sums[token]), sum.output.row(token), column, end);
      }
    });
  }
}

}  // namespace flyweight::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flyweight::kernels {

HWY_EXPORT(multiply_columns);

std::optional<FloatProduct::Input> FloatProduct::prepare(const MatrixView& input, Scratch& scratch,
                                                         const ThreadPool& pool) {
  constexpr std::int64_t kWidestChunk = 32;
  // The spare cache line keeps rows whose length is a power of two out of each other's cache sets.
  const std::int64_t stride = round_up(input.columns, kWidestChunk) + 16;
  auto* values = scratch.take<float>(input.rows * stride);
  for (std::int64_t row = 0; row < input.rows; ++row) {
    std::fill(values + row * stride + input.columns, values + (row + 1) * stride, 0.0F);
  }
  convert(input,
          {reinterpret_cast<std::byte*>(values), Encoding::kF32, input.rows, input.columns,
           stride * std::int64_t{sizeof(float)}},
          pool);
  return Input{values, stride};
}

bool FloatProduct::multiply(const SumOfProducts<Input>& sum, const ThreadPool& pool) {
  constexpr std::int64_t kProductsPerThread = 1 << 16;
  constexpr std::int64_t kTasksPerThread = 8;
  const std::int64_t columns = sum.output.columns;
  const ThreadPool threads =
      pool.sized_for(sum.output.rows * columns * sum.total_width(), kProductsPerThread);
  const std::int64_t run = round_up(ceil_div(columns, threads.size * kTasksPerThread), 16);
  threads.for_each(ceil_div(columns, run), [&](std::int64_t task, int) {
    HWY_DYNAMIC_DISPATCH(multiply_columns)(sum, task * run, std::min(columns, (task + 1) * run));
  });
  return true;
}

}  // namespace flyweight::kernels
#endif
