"""Converting a model's weights in place."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import torch

from flyweight import _core
from flyweight._adapter_state import replacing_weights
from flyweight._attention import speed_up_attention
from flyweight._fused import fuse_blocks
from flyweight._reports import StorageReport, describe_storage
from flyweight._slots import Selector, Slot, group_tied, selectors_of, slots_of
from flyweight._stored_tensor import Matmul, live_weight, new_cell, stored_parameter

_DEFAULT_KEEP = ("embed_tokens",)


def _convert(
    tied: list[Slot], target: _core.Quantization, keep_scaling: bool, matmul: Matmul | None
) -> None:
    tensor = tied[0].tensor
    weight = live_weight(tensor).cell.weight
    if weight.format != target.format or not keep_scaling:
        weight = weight.quantize(target)
    # A parameter that someone cast to FP8 has no compute type of its own.
    dtype = tensor.dtype if tensor.itemsize > 1 else torch.get_default_dtype()
    parameter = stored_parameter(new_cell(tensor, weight, target, matmul), dtype)
    for slot in tied:
        slot.replace(parameter)


def quantize(
    model: Any,
    format: str | torch.dtype,
    *,
    keep: Selector | Iterable[Selector] = _DEFAULT_KEEP,
    scale: Literal["tensor", "row", "none"] | None = None,
    matmul: Matmul | None = None,
) -> StorageReport:
    """Stores the weights of a model or pipeline in `format`, one at a time and in place.

    Norms, biases, bare parameters and small tables stay as they are, and so does what `keep`
    selects: parts of names, or layer classes. FP8 gets one scale a tensor and INT8 one a row,
    unless `scale` says otherwise. On an `empty` model it takes effect as `load` reads each weight.
    `matmul="fast"` lets linear layers round their inputs to 8 bits, where that is faster.
    """
    if not isinstance(format, str | torch.dtype):
        raise TypeError(f"format is a name such as 'int8' or 'fp8_e4m3', not {format!r}.")
    target = _core.Quantization(str(format), scale)
    _core.check_matmul("precise" if matmul is None else matmul)
    selectors = selectors_of(keep, "keep")
    slots = slots_of(model)
    for selector in selectors:
        if keep is not _DEFAULT_KEEP and not any(slot.is_selected_by([selector]) for slot in slots):
            warnings.warn(f"keep={selector!r} matches no parameter of this model.", stacklevel=2)
    classes = [s for s in selectors if not isinstance(s, str)]
    found = _core.reasons_to_keep(
        [slot.describe(slot.is_selected_by(classes)) for slot in slots],
        [s for s in selectors if isinstance(s, str)],
    )
    reasons = {slot.name: reason for slot, reason in zip(slots, found, strict=True)}

    with replacing_weights(model, slots):
        for group in group_tied(slots):
            if reasons[group[0].name] is None:
                _convert(group, target, scale is None, matmul)
    speed_up_attention(slots)
    fuse_blocks(model)
    return describe_storage(model, reasons, [])
