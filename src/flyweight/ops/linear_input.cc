#include "flyweight/ops/linear_input.h"

#include "flyweight/quant/devices.h"

namespace flyweight {

RoundedInput::RoundedInput(const at::Tensor& values, TokenFormat format) : format_(format) {
  // cuBLAS's INT8 product wants over 16 rows, and on Turing a multiple of 32. Any codes will do
  // for the padding, whose products nothing reads.
  const std::int64_t rows =
      kernels::round_up(values.size(0), format.code_type == at::kChar ? 32 : 1);
  codes_ = kernel_output({rows, values.size(1)}, format.code_type, values.device());
  scales_ = kernel_output({values.size(0)}, at::kFloat, values.device());
}

kernels::RoundedTokens RoundedInput::view() const {
  return {as_matrix(codes_), scales_.data_ptr<float>(), format_.rotation};
}

const RoundedInput& LinearInput::rounded(TokenFormat format) const {
  if (rounded_ && rounded_->format() == format) return *rounded_;
  const at::Tensor tokens = as_kernel_tokens(values_);
  RoundedInput result(tokens, format);
  run_on(tokens.device(), kernels::RowJob(kernels::RoundTokens{view_of(tokens), result.view()}));
  return rounded_.emplace(std::move(result));
}

at::Tensor as_tokens(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.reshape(
      {c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1)), tensor.size(-1)});
}

at::Tensor as_kernel_tokens(const at::Tensor& tensor) {
  const at::Tensor tokens = as_tokens(tensor.resolve_neg());
  return tokens.stride(1) == 1 ? tokens : tokens.contiguous();
}

}  // namespace flyweight
