// Where there are no kernels, each step is the same arithmetic in ATen calls.

#include "flyweight/ops/fused.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "flyweight/quant/devices.h"

namespace flyweight {
namespace {

/// Whether kernels can take them all. Throws unless each is undefined, or is on the first one's
/// device with values next to each other.
bool suit_kernels(std::initializer_list<at::Tensor> tensors) {
  const at::Device device = tensors.begin()->device();
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return true;
    TORCH_CHECK(tensor.device() == device, "A tensor on ", tensor.device(), " meets one on ",
                device, ".");
    return has_kernels(device, tensor.scalar_type()) && tensor.stride(-1) == 1;
  });
}

void require_shape(const at::Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK(!tensor.defined() || tensor.sizes() == shape, "Expected a tensor of shape ", shape,
              ", not ", tensor.sizes(), ".");
}

kernels::MatrixView row_of(const at::Tensor& vector) {
  return view_of(vector.defined() ? vector.unsqueeze(0) : vector);
}

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(at::promoteTypes(tensor.scalar_type(), at::kFloat));
}

at::Tensor rms_normalized(const at::Tensor& values, double epsilon) {
  return values.mul(values.square().mean(-1, /*keepdim=*/true).add_(epsilon).rsqrt_());
}

/// Runs a job that has an `output` and may round it too.
template <class Job>
LinearInput run_into_new(Job job, const at::Tensor& input, std::int64_t width, NextFormat next) {
  at::Tensor output = kernel_output({input.size(0), width}, input.scalar_type(), input.device());
  std::optional<RoundedInput> rounded;
  if (next) job.rounded = rounded.emplace(output, *next).view();
  job.output = as_matrix(output);
  run_on(input.device(), kernels::RowJob(job));
  return {std::move(output), std::move(rounded)};
}

}  // namespace

LinearInput normalize(const at::Tensor& input, Norm norm, const at::Tensor& scale,
                      const at::Tensor& shift, NextFormat next) {
  require_shape(scale, input.sizes().slice(1));
  require_shape(shift, input.sizes().slice(1));
  if (suit_kernels({input, scale, shift})) {
    return run_into_new(kernels::Normalize{view_of(input),
                                           norm.centres,
                                           static_cast<float>(norm.epsilon),
                                           row_of(scale),
                                           static_cast<float>(norm.scale_offset),
                                           row_of(shift),
                                           {},
                                           {}},
                        input, input.size(1), next);
  }
  at::Tensor values = widened(input);
  if (norm.centres) values = values.sub(values.mean(-1, /*keepdim=*/true));
  values = rms_normalized(values, norm.epsilon).mul_(widened(scale).add(norm.scale_offset));
  return (shift.defined() ? values.add_(shift) : values).to(input.scalar_type());
}

LinearInput activate(const at::Tensor& input, Activation activation, const ActivationExtras& extras,
                     NextFormat next) {
  const auto& [gate, prefix, scale, shift] = extras;
  const std::int64_t prefix_width = prefix.defined() ? prefix.size(1) : 0;
  require_shape(gate, input.sizes());
  require_shape(prefix, {input.size(0), prefix_width});
  TORCH_CHECK(scale.defined() == shift.defined(), "Give both a scale and a shift, or neither.");
  require_shape(scale, input.sizes().slice(1));
  require_shape(shift, input.sizes().slice(1));
  if (suit_kernels({input, gate, prefix, scale, shift})) {
    return run_into_new(kernels::Activate{view_of(prefix),
                                          view_of(input),
                                          row_of(scale),
                                          row_of(shift),
                                          static_cast<float>(activation.linear),
                                          static_cast<float>(activation.cubic),
                                          view_of(gate),
                                          {},
                                          {}},
                        input, prefix_width + input.size(1), next);
  }
  const at::Tensor x = scale.defined() ? widened(input).mul(scale).add_(shift) : widened(input);
  at::Tensor values =
      x.square().mul_(activation.cubic).add_(activation.linear).mul_(x).sigmoid_().mul_(x);
  values = (gate.defined() ? values.mul_(gate) : values).to(input.scalar_type());
  return prefix.defined() ? at::cat({prefix, values}, 1) : values;
}

Turns Turns::by(const at::Tensor& angles, at::Device device) {
  const at::Tensor cosine = angles.cos().to(at::kFloat);
  const at::Tensor sine = angles.sin().to(at::kFloat);
  return {at::stack({cosine, cosine}, -1).flatten(1).to(device),
          at::stack({sine.neg(), sine}, -1).flatten(1).to(device)};
}

void normalize_and_turn(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                        const Turns& turns, const at::Tensor& output) {
  const std::int64_t width = turns.cosines.size(-1);
  require_shape(weight, {width});
  require_shape(output, input.sizes());
  require_shape(turns.cosines, {input.size(0), width});
  require_shape(turns.sines, turns.cosines.sizes());
  TORCH_CHECK(width > 0 && width % 2 == 0 && input.size(1) % width == 0, input.size(1),
              " values are not whole heads of ", width, ".");
  if (suit_kernels({input, weight, turns.cosines, turns.sines, output})) {
    run_on(input.device(), kernels::RowJob(kernels::TurnHeads{
                               view_of(input), row_of(weight), static_cast<float>(epsilon),
                               view_of(turns.cosines), view_of(turns.sines), as_matrix(output)}));
    return;
  }
  at::Tensor heads = widened(input).unflatten(1, {-1, width});
  if (weight.defined()) heads = rms_normalized(heads, epsilon).mul_(weight);
  const at::Tensor swapped = heads.unflatten(2, {-1, 2}).flip(3).flatten(2);
  output.copy_(
      heads.mul(turns.cosines.unsqueeze(1)).addcmul_(swapped, turns.sines.unsqueeze(1)).flatten(1));
}

void add_gated(const at::Tensor& state, const at::Tensor& gate, const at::Tensor& update,
               const at::Tensor& output) {
  require_shape(output, state.sizes());
  require_shape(gate, state.sizes().slice(1));
  require_shape(update, state.sizes());
  if (suit_kernels({state, gate, update, output})) {
    run_on(state.device(), kernels::RowJob(kernels::AddGated{view_of(state), row_of(gate),
                                                             view_of(update), as_matrix(output)}));
  } else {
    output.copy_(state.addcmul(gate, update));
  }
}

}  // namespace flyweight
