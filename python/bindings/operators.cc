// torch.ops.flyweight. Sizes are passed because tracing cannot look behind a handle.

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "flyweight/ops/cast.h"
#include "flyweight/ops/linear.h"
#include "handles.h"

namespace flyweight::python {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

void check_size(bool unchanged) {
  TORCH_CHECK(unchanged, "This weight has changed its shape. Read it from its layer again.");
}

/// With `backward`, multiplies by the weight itself instead of its transpose.
at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& handle,
                         const OptionalTensor& bias, std::int64_t out_features, bool backward) {
  const Recipe weight = weight_of(handle)->recipe(backward);
  at::Tensor output = backward ? linear_input_gradient(input, weight)
                               : linear(input, weight, bias.value_or(at::Tensor()));
  check_size(output.size(-1) == out_features);
  return output;
}

/// A borrowed result may be the weight's own read-only memory.
at::Tensor decode_kernel(const at::Tensor& handle, at::IntArrayRef shape, at::ScalarType type,
                         at::Device device, bool borrow) {
  const std::shared_ptr<LiveWeight> live = weight_of(handle);
  const std::shared_ptr<Residence> residence = live->stored()->residence();
  const Recipe weight = live->recipe();
  // Autograd may save the result, which must then be neither a staging buffer nor an inference
  // tensor.
  borrow = borrow && !(residence && residence->streams()) &&
           (c10::InferenceMode::is_enabled() || !weight.base.codes().is_inference());
  check_size(shape == weight.shape);
  require_values(weight, device);
  return borrow ? cast_for_use(weight, type, device) : weight.values(type, device);
}

at::Tensor embedding_kernel(const at::Tensor& indices, const at::Tensor& handle, std::int64_t width,
                            at::ScalarType type) {
  at::Tensor rows = embedding(indices, weight_of(handle)->recipe(), type);
  check_size(rows.size(-1) == width);
  return rows;
}

/// A handle to what the weight is now, whatever happens to it later.
at::Tensor freeze_kernel(const at::Tensor& handle) {
  return make_handle(weight_of(handle)->snapshot());
}

at::Tensor call_linear(const at::Tensor& input, const at::Tensor& handle,
                       const OptionalTensor& bias, c10::SymInt out_features, bool backward) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("flyweight::linear", "")
                             .typed<decltype(call_linear)>();
  return op.call(input, handle, bias, std::move(out_features), backward);
}

at::Tensor call_freeze(const at::Tensor& handle) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("flyweight::freeze", "")
                             .typed<decltype(call_freeze)>();
  return op.call(handle);
}

/// Saves no input and no decoded weight: the backward pass decodes again.
struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& handle, const OptionalTensor& bias,
                            const c10::SymInt& out_features, bool backward) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({call_freeze(handle)});
    context->saved_data["in_features"] = input.sym_size(-1);
    context->saved_data["backward"] = backward;
    context->saved_data["input_gradient"] = input.requires_grad();
    if (bias && bias->requires_grad()) context->saved_data["bias_device"] = bias->device();
    return call_linear(input, handle, bias, out_features, backward);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& saved = context->saved_data;
    const at::Tensor& gradient = gradients.front();
    variable_list results(5);
    if (saved["input_gradient"].toBool()) {
      results[0] = call_linear(gradient, context->get_saved_variables().front(), std::nullopt,
                               saved["in_features"].toSymInt(), !saved["backward"].toBool());
    }
    if (saved.count("bias_device") != 0) {
      results[2] =
          gradient.sum_to_size_symint({gradient.sym_size(-1)}).to(saved["bias_device"].toDevice());
    }
    return results;
  }
};

at::Tensor linear_autograd(const at::Tensor& input, const at::Tensor& handle,
                           const OptionalTensor& bias, c10::SymInt out_features, bool backward) {
  TORCH_CHECK(!input._fw_grad(0).defined(),
              "Flyweight's linear layers have no forward-mode gradients.");
  if (at::GradMode::is_enabled() && (input.requires_grad() || (bias && bias->requires_grad()))) {
    return LinearFunction::apply(input, handle, bias, out_features, backward);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call_linear(input, handle, bias, std::move(out_features), backward);
}

at::Tensor linear_autocast(const at::Tensor& input, const at::Tensor& handle,
                           const OptionalTensor& bias, c10::SymInt out_features, bool backward) {
  const at::DeviceType device = input.device().type();
  const bool lowered = at::autocast::is_autocast_enabled(device) && !backward;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call_linear(
      lowered ? at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), input, device)
              : input,
      handle, bias, std::move(out_features), backward);
}

}  // namespace

TORCH_LIBRARY(flyweight, library) {
  library.def(
      "linear(Tensor input, Tensor handle, Tensor? bias, SymInt out_features, bool backward) -> "
      "Tensor");
  library.def(
      "decode(Tensor handle, SymInt[] shape, ScalarType type, Device device, bool borrow) -> "
      "Tensor");
  library.def("embedding(Tensor indices, Tensor handle, SymInt width, ScalarType type) -> Tensor");
  library.def("freeze(Tensor handle) -> Tensor");

  const auto any_device = [](auto kernel) {
    return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel);
  };
  library.impl("linear", any_device(TORCH_FN(linear_kernel)));
  library.impl("decode", any_device(TORCH_FN(decode_kernel)));
  library.impl("embedding", any_device(TORCH_FN(embedding_kernel)));
  library.impl("freeze", any_device(TORCH_FN(freeze_kernel)));
  library.impl("linear", c10::DispatchKey::Autograd, TORCH_FN(linear_autograd));
  for (const c10::DispatchKey key :
       {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
        c10::DispatchKey::AutocastXPU, c10::DispatchKey::AutocastMPS}) {
    library.impl("linear", key, TORCH_FN(linear_autocast));
  }
}

}  // namespace flyweight::python
