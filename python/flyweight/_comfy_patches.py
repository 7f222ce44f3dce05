"""ComfyUI's patch tables, respelled as the tensors of adapter files."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# The suffix of each item of an adapter object's `weights`.
_SUFFIXES = {
    "lora": "lora_up.weight lora_down.weight alpha lora_mid.weight dora_scale reshape_weight",
    "loha": "hada_w1_a hada_w1_b alpha hada_w2_a hada_w2_b hada_t1 hada_t2 dora_scale",
    "lokr": "lokr_w1 lokr_w2 alpha lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2 dora_scale",
    "glora": "a1.weight a2.weight b1.weight b2.weight alpha dora_scale",
    "oft": "oft_blocks rescale alpha dora_scale",
    "boft": "oft_blocks rescale alpha dora_scale",
    "diff": "diff",
    "set": "set_weight",
}


def is_patch_table(source: Mapping[str, Any]) -> bool:
    return all(isinstance(patches, list | tuple) for patches in source.values())


def _tensors_of(key: str, entry: Sequence[Any]) -> dict[str, Tensor]:
    defaults: list[Any] = [1.0, None, None]
    strength, patch, base_strength, offset, function = [*entry, *defaults[len(entry) - 2 :]]
    if hasattr(patch, "weights"):
        kind, values = getattr(patch, "name", "lora"), patch.weights
    else:
        kind, values = patch if len(patch) == 2 else ("diff", patch)
    suffixes = _SUFFIXES.get(kind, "").split()
    if not suffixes or any(extra for extra in values[len(suffixes) :]):
        raise ValueError(
            f"The patch on {key} is a '{kind}' of a form that Flyweight does not know."
        )
    if base_strength != 1 or function is not None or (offset is not None and offset[0] != 0):
        raise ValueError(
            f"The patch on {key} scales the model, has a function or cuts columns, "
            "which Flyweight does not support."
        )

    named = dict(zip(suffixes, values, strict=False))
    named |= {"patch_strength": strength, "patch_rows": offset and offset[1:]}
    layer = key.removesuffix(".weight").removesuffix(".bias")
    if key.endswith(".bias"):
        named = {
            {"diff": "diff_b", "set_weight": "set_bias"}.get(s, s): v for s, v in named.items()
        }
    elif key.endswith("norm.scale"):
        layer = key.removesuffix(".scale")
    return {
        f"{layer}.{s}": torch.as_tensor(value) for s, value in named.items() if value is not None
    }


def tensor_sets(table: Mapping[str, Sequence[Sequence[Any]]]) -> list[dict[str, Tensor]]:
    """One set of tensors for each patch, in the order in which they apply."""
    return [_tensors_of(key, entry) for key, entries in table.items() for entry in entries]
