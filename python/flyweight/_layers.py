"""What torch's layers do when their weight is a stored tensor."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flyweight import _core, _operators
from flyweight._stored_tensor import HANDLERS, StoredTensor, decode, live_weight


def _is_frozen(tensor: Any) -> bool:
    """Whether it is a stored weight that autograd need not see."""
    return isinstance(tensor, StoredTensor) and not (
        tensor.requires_grad and torch.is_grad_enabled()
    )


def _for_use(value: Any, like: Tensor) -> Any:
    """A layer's tensor in the type and place of its input."""
    if _is_frozen(value):
        # A compiled graph may reuse what an operator returns, so it must not be lent the storage.
        return decode(value, like.dtype, like.device, borrow=not torch.compiler.is_compiling())
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(like.device, like.dtype)
    return value


def _decoding_again(output: Tensor, saved_as: str, weight: Any) -> Tensor:
    """Makes the backward pass decode the weight again, instead of holding a full-size copy."""
    if torch.compiler.is_compiling() or output.grad_fn is None or not _is_frozen(weight):
        return output
    saved = getattr(output.grad_fn, f"_raw_saved_{saved_as}", None)
    if saved is not None and saved.unpack_hook is None and saved.data is not None:
        handle = _operators.freeze(weight._handle)
        saved.register_hooks(
            lambda values: (values.shape, values.dtype, values.device),
            lambda form: _operators.decode(handle, *form, False),
        )
    return output


def _cast_on_use(func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not input.is_floating_point():
        return func(input, *args, **kwargs)
    output = func(
        input,
        *[_for_use(value, input) for value in args],
        **{name: _for_use(value, input) for name, value in kwargs.items()},
    )
    return _decoding_again(output, "weight", args[0] if args else kwargs.get("weight"))


def _linear(
    func: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if not _is_frozen(weight) or weight.dim() != 2 or isinstance(input, StoredTensor):
        return _cast_on_use(func, input, weight, bias)
    if isinstance(bias, StoredTensor):
        bias = _for_use(bias, input)
    output: Tensor = _operators.linear(input, weight._handle, bias, weight.shape[0], False)  # type: ignore[attr-defined]
    return output


def _conv2d(
    func: Callable[..., Tensor], input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Takes the CPU kernel for the call as nn.Conv2d makes it, if its steps are ones."""
    if len(args) == 5 and isinstance(weight, StoredTensor) and _operators.is_plain_inference(input):
        bias, stride, padding, dilation, groups = args
        if (
            (stride, dilation, groups) == ((1, 1), (1, 1), 1)
            and type(padding) is tuple
            and padding[1:]
        ):
            bias = _for_use(bias, input)
            output = _core.convolution_on_cpu(input, live_weight(weight), bias, padding)
            if output is not None:
                return output
    return _cast_on_use(func, input, weight, *args, **kwargs)


def _addmm(
    func: Callable[..., Tensor], input: Tensor, mat1: Tensor, mat2: Tensor, **kwargs: Any
) -> Tensor:
    """GPT-2's Conv1D."""
    output = func(_for_use(input, mat1), mat1, _for_use(mat2, mat1), **kwargs)
    return _decoding_again(output, "mat2", mat2)


def _embedding(
    func: Callable[..., Tensor],
    input: Tensor,
    weight: StoredTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not _is_frozen(weight):
        return func(input, weight, padding_idx, max_norm, *args, **kwargs)
    if max_norm is not None:  # it rescales rows in place
        return func(
            input,
            decode(weight, weight.dtype, input.device),
            padding_idx,
            max_norm,
            *args,
            **kwargs,
        )
    rows: Tensor = _operators.embedding(input, weight._handle, weight.shape[1], weight.dtype)
    return rows


HANDLERS.update(
    {
        F.linear: _linear,
        F.embedding: _embedding,
        torch.addmm: _addmm,
        F.conv1d: _cast_on_use,
        F.conv2d: _conv2d,
        F.conv3d: _cast_on_use,
        F.conv_transpose1d: _cast_on_use,
        F.conv_transpose2d: _cast_on_use,
        F.conv_transpose3d: _cast_on_use,
        F.group_norm: _cast_on_use,
        F.layer_norm: _cast_on_use,
        F.rms_norm: _cast_on_use,
    }
)
