"""The extension's operators, and the shapes that tracing needs for them."""

import torch
from torch import Tensor

from flyweight import _core as _core  # registers the operators

linear = torch.ops.flyweight.linear.default
decode = torch.ops.flyweight.decode.default
freeze = torch.ops.flyweight.freeze.default
embedding = torch.ops.flyweight.embedding.default


def is_plain_inference(input: object) -> bool:
    """Whether a kernel may take this input without torch's dispatcher, as nothing is recording."""
    return (
        not torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and type(input) is Tensor
        and not torch.is_autocast_enabled("cpu" if input.is_cpu else "cuda")
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())
        and not (torch._C._are_functorch_transforms_active() or input.is_neg())
    )


@torch.library.register_fake("flyweight::linear")
def _(input: Tensor, handle: Tensor, bias: Tensor | None, outputs: int, backward: bool) -> Tensor:
    return input.new_empty((*input.shape[:-1], outputs))


@torch.library.register_fake("flyweight::decode")
def _(
    handle: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device, borrow: bool
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


@torch.library.register_fake("flyweight::embedding")
def _(indices: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, width), dtype=dtype)


@torch.library.register_fake("flyweight::freeze")
def _(handle: Tensor) -> Tensor:
    return torch.empty_like(handle)
