"""Sends the attention of quantized models on the CPU to the int16 kernel.

A quantized value projection marks its output, and attention recognises the mark. So no forward
is replaced, nothing global changes, and any other use of the values simply drops the mark.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flyweight import _core
from flyweight._read_only import Transient
from flyweight._slots import Slot
from flyweight._stored_tensor import StoredTensor, stored_weight

_VALUE_LAYERS = {"to_v", "to_qkv", "v", "v_proj", "qkv"}
_LEAST_VALUES = 2**16  # below this, carrying the mark costs more than the kernel saves

# What lies between a projection and attention: reshaping, joining streams, PEFT's sum.
_KEEPS_MARK = {
    "add",
    "__add__",
    "cat",
    "chunk",
    "contiguous",
    "__getitem__",
    "permute",
    "reshape",
    "split",
    "to",
    "transpose",
    "unbind",
    "unflatten",
    "view",
}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    ordinary = all(
        type(t) in (Tensor, _Values) and not t.requires_grad for t in (query, key, value)
    )
    if not ordinary or attn_mask is not None or dropout_p or is_causal:
        return None
    # The flag is how torch.nn.attention.sdpa_kernel asks for another back end, on any device.
    if not torch.backends.cuda.flash_sdp_enabled():
        return None
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (t.to(torch.get_autocast_dtype("cpu")) for t in (query, key, value))
    return _core.attention_on_cpu(query, key, value, scale)


def _marked(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(_Values) if type(tensor) is Tensor else tensor


class _Values(Transient):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(kind not in (cls, Tensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.scaled_dot_product_attention and not torch.compiler.is_compiling():
                output = _attend(*args, **(kwargs or {}))
                if output is not None:
                    return output
            result = func(*args, **(kwargs or {}))
            keeps_mark = getattr(func, "__name__", "") in _KEEPS_MARK
            return tree_map_only(Tensor, _marked, result) if keeps_mark else result


def _mark_values(layer: nn.Module, inputs: Any, output: Any) -> Tensor | None:
    if torch.compiler.is_compiling() or type(output) is not Tensor or torch._C._is_tracing():
        return None
    if output.numel() < _LEAST_VALUES or not output.is_cpu or output.requires_grad:
        return None
    weight = layer.weight
    return (
        _marked(output)
        if isinstance(weight, StoredTensor) and stored_weight(weight).quantized
        else None
    )


def speed_up_attention(slots: Iterable[Slot]) -> None:
    for slot in slots:
        layer = slot.name.replace(".base_layer", "").removesuffix(".weight").rpartition(".")[2]
        is_stored = isinstance(slot.tensor, StoredTensor)
        if (
            layer in _VALUE_LAYERS
            and is_stored
            and _mark_values not in slot.module._forward_hooks.values()
        ):
            slot.module.register_forward_hook(_mark_values)
