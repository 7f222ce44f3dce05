// One row of each job of jobs.h, written once for every back end. Include it inside a namespace
// that has FLYWEIGHT_INLINE, a vector `Floats` with + - * /, and:
//
//   splat(x), exp_of(v), swap_pairs(v), sum_of(v)
//   larger_magnitude(a, b), largest_of(v)    in which NaN is the largest
//   zero_from(v, n)                          lanes from n on become zero
//   load(matrix, row, column)                zeros past the row's end
//   load_int32(matrix, row, column), store(v, matrix, row, column)
//
// A row is shared by a team of threads, which has:
//
//   for_each_vector(columns, body(column))   this thread's part of a row
//   for_each_rotated(matrix, row, body(column, v))
//   sum(x), largest(x), synchronize(), leads()

template <class Team>
FLYWEIGHT_INLINE void round_token(const Team& team, MatrixView input, std::int64_t row,
                                  const RoundedTokens& rounded) {
  if (rounded.codes.data == nullptr) return;
  team.synchronize();  // others may just have written this row
  input.rotation = rounded.rotation;
  Floats peaks = splat(0.0F);
  team.for_each_rotated(input, row,
                        [&](std::int64_t, Floats x) { peaks = larger_magnitude(peaks, x); });
  const float exact = team.largest(largest_of(peaks)) / grid_of(rounded.codes.encoding).largest;
  const float scale = exact < 0x1p-126F ? 0x1p-126F : exact;
  if (team.leads()) rounded.scales[row] = scale;
  const Floats inverse = splat(1 / scale);
  team.for_each_rotated(input, row, [&](std::int64_t column, Floats x) {
    store(x * inverse, rounded.codes, row, column);
  });
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const RoundTokens& job, std::int64_t row) {
  round_token(team, job.input, row, job.rounded);
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const FinishProduct& job, std::int64_t row) {
  const bool one_scale = job.weight_scales.columns == 1;
  const Floats token_scale =
      splat(job.token_scales[row] *
            (one_scale ? *reinterpret_cast<const float*>(job.weight_scales.data) : 1));
  team.for_each_vector(job.output.columns, [&](std::int64_t column) {
    Floats y = job.product_is_int32 ? load_int32(job.product, row, column)
                                    : load(job.product, row, column);
    if (!one_scale) y = y * load(job.weight_scales, 0, column);
    y = y * token_scale;
    if (job.bias.data != nullptr) y = y + load(job.bias, 0, column);
    if (job.addend.data != nullptr) y = y + load(job.addend, row, column);
    store(y, job.output, row, column);
  });
}

template <class Team>
FLYWEIGHT_INLINE float mean_of(const Team& team, const MatrixView& input, std::int64_t row) {
  Floats sums = splat(0.0F);
  team.for_each_vector(input.columns,
                       [&](std::int64_t column) { sums = sums + load(input, row, column); });
  return team.sum(sum_of(sums)) / static_cast<float>(input.columns);
}

template <class Team>
FLYWEIGHT_INLINE float inverse_deviation(const Team& team, const MatrixView& input,
                                         std::int64_t row, float mean, float epsilon) {
  Floats squares = splat(0.0F);
  team.for_each_vector(input.columns, [&](std::int64_t column) {
    const Floats x = zero_from(load(input, row, column) - splat(mean), input.columns - column);
    squares = squares + x * x;
  });
  return 1 / sqrtf(team.sum(sum_of(squares)) / static_cast<float>(input.columns) + epsilon);
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const Normalize& job, std::int64_t row) {
  const float mean = job.centres ? mean_of(team, job.input, row) : 0;
  const Floats inverse = splat(inverse_deviation(team, job.input, row, mean, job.epsilon));
  team.for_each_vector(job.input.columns, [&](std::int64_t column) {
    Floats y = (load(job.input, row, column) - splat(mean)) * inverse;
    y = y * (load(job.scale, 0, column) + splat(job.scale_offset));
    if (job.shift.data != nullptr) y = y + load(job.shift, 0, column);
    store(y, job.output, row, column);
  });
  round_token(team, job.output.view(), row, job.rounded);
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const Activate& job, std::int64_t row) {
  const MutableMatrix first = job.output.columns_from(0, job.prefix.columns);
  team.for_each_vector(first.columns, [&](std::int64_t column) {
    store(load(job.prefix, row, column), first, row, column);
  });
  const MutableMatrix rest = job.output.columns_from(first.columns, job.input.columns);
  team.for_each_vector(rest.columns, [&](std::int64_t column) {
    Floats x = load(job.input, row, column);
    if (job.scale.data != nullptr) x = x * load(job.scale, 0, column) + load(job.shift, 0, column);
    Floats y = x / (splat(1.0F) + exp_of(x * (splat(-job.linear) - splat(job.cubic) * x * x)));
    if (job.gate.data != nullptr) y = y * load(job.gate, row, column);
    store(y, rest, row, column);
  });
  round_token(team, job.output.view(), row, job.rounded);
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const TurnHeads& job, std::int64_t row) {
  const std::int64_t width = job.cosines.columns;
  const auto heads =
      static_cast<std::int32_t>(job.input.columns) / static_cast<std::int32_t>(width);
  const std::int32_t token = static_cast<std::int32_t>(row) / heads;
  const std::int64_t first_column = (row - token * heads) * width;
  const MatrixView input = job.input.columns_from(first_column, width);
  const MutableMatrix output = job.output.columns_from(first_column, width);
  const bool normalizes = job.weight.data != nullptr;
  const Floats inverse =
      splat(normalizes ? inverse_deviation(team, input, token, 0, job.epsilon) : 1);
  team.for_each_vector(width, [&](std::int64_t column) {
    Floats x = load(input, token, column);
    if (normalizes) x = x * inverse * load(job.weight, 0, column);
    store(x * load(job.cosines, token, column) + swap_pairs(x) * load(job.sines, token, column),
          output, token, column);
  });
}

template <class Team>
FLYWEIGHT_INLINE void run_row(const Team& team, const AddGated& job, std::int64_t row) {
  team.for_each_vector(job.state.columns, [&](std::int64_t column) {
    const Floats update = load(job.gate, 0, column) * load(job.update, row, column);
    store(load(job.state, row, column) + update, job.output, row, column);
  });
}
