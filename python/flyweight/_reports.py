"""What the calls return."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from flyweight import _core
from flyweight._slots import group_tied, slots_of
from flyweight._stored_tensor import StoredTensor, live_weight, stored_weight

_MANY_TOKENS = 1024


class AdapterWarning(UserWarning):
    """An adapter applies only in part, or not quite where it says."""


@dataclass(frozen=True, repr=False)
class StorageReport:
    """How a model's parameters are stored. Tied ones count once, under their first name."""

    converted: dict[str, str]
    """The format of each parameter that is stored in 8 bits or was converted as asked."""
    kept: dict[str, str]
    """The others, each with the reason."""
    stored_bytes: int
    coverage: float
    """The share of all values that `converted` holds."""
    kernel: str
    paths: dict[str, str]
    """For each stored linear weight, what multiplies by it, and why nothing faster does. Where
    that depends on the number of tokens, it is for many."""
    unused: list[str] = field(default_factory=list)
    """After `load` with `strict=False`, the file's tensors that the model has no place for."""

    def __repr__(self) -> str:
        def counts(values: Mapping[str, str]) -> str:
            return (
                ", ".join(
                    f"{count} {what}" for what, count in Counter(values.values()).most_common()
                )
                or "none"
            )

        lines = [
            f"{_core.size_text(self.stored_bytes)} of weights",
            f"converted ({self.coverage:.1%} of values): {counts(self.converted)}",
            f"kept: {counts(self.kept)}",
            f"linear kernel: {self.kernel}",
            f"products: {counts(self.paths)}",
        ]
        return "\n  ".join(
            lines + ([f"unused in the file: {len(self.unused)}"] if self.unused else [])
        )


def _kernel_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{_core.instruction_set()} on {torch.get_num_threads()} threads"
    capability = _core.cuda_capability(device)
    return f"CUDA, compute capability {capability / 10}" if capability else f"ATen on {device.type}"


def describe_storage(
    target: Any, reasons: Mapping[str, str | None], unused: list[str]
) -> StorageReport:
    converted, kept, paths = {}, {}, {}
    stored_bytes = converted_values = all_values = 0
    devices = set()
    for slot, *_ in group_tied(slots_of(target)):
        tensor = slot.tensor
        weight = stored_weight(tensor) if isinstance(tensor, StoredTensor) else None
        stored_bytes += weight.stored_bytes if weight else tensor.nbytes
        all_values += tensor.numel()
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        devices.add(device)
        if weight and slot.kind == _core.LayerKind.LINEAR and tensor.dim() == 2:
            paths[slot.name] = live_weight(tensor).path(tensor.dtype, _MANY_TOKENS, device)
        reason = reasons.get(slot.name, "not 8-bit")
        if weight and (weight.quantized or reason is None):
            converted[slot.name] = weight.format
            converted_values += tensor.numel()
        else:
            kept[slot.name] = reason or "not 8-bit"
    kernel = ", ".join(sorted({_kernel_of(device) for device in devices or [torch.device("cpu")]}))
    return StorageReport(
        converted, kept, stored_bytes, converted_values / max(all_values, 1), kernel, paths, unused
    )


def storage(model: Any) -> StorageReport:
    """How a model or pipeline is stored now, and which kernel runs its linear layers."""
    return describe_storage(model, {}, [])


@dataclass(frozen=True, repr=False)
class AdapterReport:
    """What became of every tensor of an adapter."""

    name: str
    reference: str | None
    """The path or hub reference as it was given."""
    strength: float
    applied: list[str]
    """The adapter's keys that apply."""
    skipped: dict[str, list[str]]
    """The others, by reason."""
    parameters: list[str]
    """The model's parameters that it changes."""
    algebras: dict[str, int]
    ranks: list[int]
    scales: list[float]
    """Alpha over rank, as used."""
    notes: list[str]
    details: str

    def __repr__(self) -> str:
        return f"{self.name} at strength {self.strength:g}: {self.details}"


@dataclass(frozen=True, repr=False)
class MergeReport:
    """What rounding did to the adapters' summed delta, in the weights that a call merged."""

    merged: int
    """How many of the model's tensors hold adapters."""
    kept: float
    """The share of the delta that survived."""
    noise: float
    """The rounding error, as a multiple of the delta."""
    details: str

    def __repr__(self) -> str:
        return f"merged into {self.merged} tensors: {self.details}"
