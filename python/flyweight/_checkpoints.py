"""Loading and saving models."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from flyweight import _core
from flyweight._adapter_state import replacing_weights
from flyweight._attention import speed_up_attention
from flyweight._fused import fuse_blocks
from flyweight._paths import as_path, find_model
from flyweight._placement import is_placed
from flyweight._reports import AdapterWarning, StorageReport, describe_storage
from flyweight._slots import Selector, Slot, group_tied, require_module, selectors_of, slots_of
from flyweight._stored_tensor import (
    Matmul,
    StoredTensor,
    live_weight,
    new_cell,
    stored_parameter,
    stored_weight,
)

_COMPUTE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _unexpected(model: nn.Module, unused: list[str]) -> list[str]:
    """The unused tensors that the model's class does not expect to find in files."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    buffers = {name for name, _ in model.named_buffers()}
    return [n for n in unused if n not in buffers and not any(re.search(p, n) for p in patterns)]


def _compute_type(slot: Slot, dtype: torch.dtype | None) -> torch.dtype:
    own = slot.tensor.dtype
    if not own.is_floating_point:
        return own
    chosen = dtype or (own if own in _COMPUTE_TYPES else torch.get_default_dtype())
    return torch.promote_types(chosen, torch.float32) if slot.pinned_to_f32 else chosen


def _read(
    loader: _core.ModelLoader,
    index: int,
    slot: Slot,
    stored: bool,
    dtype: torch.dtype,
    device: torch.device,
    matmul: Matmul | None,
) -> Tensor:
    old = slot.unadapted
    assert old is not None
    if stored:
        requested = live_weight(old).cell.requested if isinstance(old, StoredTensor) else None
        weight = loader.weight(index, requested).to(device)
        return stored_parameter(new_cell(old, weight, requested, matmul), dtype)
    values = loader.tensor(index, dtype).to(device)
    return values if slot.is_buffer else nn.Parameter(values, old.requires_grad)


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    strict: bool = True,
    cast_on_use: bool | Selector | Iterable[Selector] = True,
    mmap: bool = True,
    matmul: Matmul | None = None,
) -> StorageReport:
    """Fills a model from a safetensors or GGUF file, a shard index, a folder or the hub, or leaves
    it unchanged. The file may use the architecture's other naming, and may hold other models too.

    Layers' weights stay as the file stores them, and follow each input's type and device.
    `cast_on_use` can name the layers that do so, by class or by part of a name; the others get
    ordinary, trainable parameters. `dtype` is the compute type, by default the model's own.
    A missing tensor or an unused scale is an error, and so are tensors left over, unless `strict`
    is false. With `mmap`, the file must not be overwritten in place while the model lives.
    `matmul="fast"` lets linear layers round their inputs to 8 bits, where that is faster.
    An `empty` model comes out in evaluation mode, as from `from_pretrained`.
    """
    model = require_module(model, "fw.load")
    if dtype is not None and dtype not in _COMPUTE_TYPES:
        raise ValueError(
            "dtype is the compute type: torch.float32, bfloat16, float16 or float64, "
            f"not {dtype!r}. For 8-bit storage, use fw.quantize."
        )
    _core.check_matmul("precise" if matmul is None else matmul)
    chosen = None if device is None else torch.empty(0, device=device).device
    placed = is_placed(model)
    if placed and chosen is not None:
        raise ValueError("This model is placed, so fw.place chooses its devices.")
    selectors = [] if isinstance(cast_on_use, bool) else selectors_of(cast_on_use, "cast_on_use")
    slots = slots_of(model, buffers="saved")
    saved = {id(slot.tensor) for slot in slots}
    for name, buffer in model.named_buffers():
        if buffer.is_meta and id(buffer) not in saved:
            raise ValueError(
                f"The buffer {name} has no values, and no file holds it. "
                "Build the model under fw.empty()."
            )

    level = getattr(model, "base_model_prefix", "")
    loader = _core.ModelLoader(
        find_model(path, type(model).__name__),
        [slot.describe() for slot in slots],
        f"{level}." if level else "",
        mmap,
    )
    unused = _unexpected(model, loader.unused)
    if strict and unused:
        raise ValueError(
            f"{os.fspath(path)} has {len(unused)} tensors that this model has no place for: "
            f"{_core.some_of(unused)}. Check the model's config, "
            "or pass strict=False to leave them out."
        )

    was_empty = all(parameter.is_meta for parameter in model.parameters())
    owners = loader.owners
    loaded: dict[int, Tensor] = {}
    with torch.inference_mode(False):
        for index, slot in enumerate(slots):
            if owners[index] == index:
                stored = slot.is_layer_weight and (
                    cast_on_use is True or slot.is_selected_by(selectors)
                )
                on_host = placed or slot.tensor.is_meta
                place = chosen or (torch.device("cpu") if on_host else slot.tensor.device)
                loaded[index] = _read(
                    loader, index, slot, stored, _compute_type(slot, dtype), place, matmul
                )
    with replacing_weights(model, slots):
        for slot, owner in zip(slots, owners, strict=True):
            slot.replace(loaded[owner])
    if chosen is not None:
        model.to(chosen)  # the buffers that no file holds
    if was_empty:
        model.eval()
    speed_up_attention(slots)
    fuse_blocks(model)
    return describe_storage(model, {}, unused)


def save(
    model: nn.Module, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a model as it is stored, in ComfyUI's layout. The old file stays if that fails.

    Merged adapters are saved with the weights. Live ones are not part of them.
    """
    model = require_module(model, "fw.save")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("metadata maps strings to strings.")
    adapted = [slot for slot in slots_of(model, created=True) if slot.is_adapted]
    changed = [slot for slot in adapted if live_weight(slot.tensor).merged]
    if len(changed) < len(adapted):
        warnings.warn(
            "Live adapters are not saved with the weights. "
            "To include them, call merge() on fw.adapters(model) first.",
            AdapterWarning,
            stacklevel=2,
        )
    names = {slot.name for slot in changed}
    others = (slot for slot in slots_of(model, buffers="saved") if slot.name not in names)
    unchanged = [group[0] for group in group_tied(others)]
    weights, tensors = {}, {}
    for slot in changed + unchanged:
        if isinstance(slot.tensor, StoredTensor):
            weights[slot.name] = stored_weight(slot.tensor)
        else:
            tensors[slot.name] = slot.tensor.detach()
    _core.save_weights(as_path(path), weights, tensors, {"format": "pt", **(metadata or {})})
