"""The places in a model that hold tensors, described for the core."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from flyweight import _core, _loans
from flyweight._core import LayerKind

Selector = str | type[nn.Module]
"""Part of a tensor's name, or a class of layer."""

Buffers = Literal["none", "saved", "all"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TAKES_BIAS = (nn.Linear, nn.LayerNorm, nn.GroupNorm, *_CONVOLUTIONS)


def _kind_of(module: nn.Module) -> LayerKind:
    if isinstance(module, nn.Linear):
        return LayerKind.LINEAR
    if isinstance(module, _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS):
        return LayerKind.CONVOLUTION
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return LayerKind.EMBEDDING
    classes = [kind.__name__ for kind in type(module).__mro__]
    if "Conv1D" in classes:
        return LayerKind.TRANSPOSED_LINEAR
    return LayerKind.NORM if any("Norm" in name for name in classes) else LayerKind.OTHER


@dataclass(frozen=True)
class Slot:
    """One parameter or saved buffer of one module, under one of its names."""

    name: str
    module: nn.Module
    attribute: str
    pinned_to_f32: bool = False

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    @property
    def tensor(self) -> Tensor:
        holder = self.module._buffers if self.is_buffer else self.module._parameters
        tensor = holder[self.attribute]
        assert tensor is not None
        return tensor

    @property
    def unadapted(self) -> Tensor | None:
        """What it holds when no adapter is on it. Tied slots give the same object."""
        return _loans.unadapted(self.module, self.attribute) if self.is_adapted else self.tensor

    @property
    def is_adapted(self) -> bool:
        return _loans.is_on_loan(self.module, self.attribute)

    @property
    def kind(self) -> LayerKind:
        return _kind_of(self.module)

    @property
    def is_layer_weight(self) -> bool:
        """Whether its layer can take it as a stored weight."""
        if self.is_buffer or self.attribute != "weight" or not self.tensor.is_floating_point():
            return False
        # Batch and instance norms have running statistics beside their weight, which cannot follow.
        if "running_mean" in self.module._buffers:
            return False
        return self.kind != LayerKind.OTHER or self.tensor.dim() >= 2

    def replace(self, tensor: Tensor) -> None:
        """Puts another tensor here, beneath any adapters. Registration hooks do not run."""
        if self.is_buffer:
            self.module._buffers[self.attribute] = tensor
        elif self.is_adapted:
            _loans.replace_unadapted(self.module, self.attribute, tensor)
        else:
            self.module._parameters[self.attribute] = tensor  # type: ignore[assignment]

    def is_selected_by(self, selectors: Iterable[Selector]) -> bool:
        return any(
            s in self.name if isinstance(s, str) else isinstance(self.module, s) for s in selectors
        )

    def describe(self, kept_by_class: bool = False) -> _core.ParameterInfo:
        tensor = self.unadapted
        assert tensor is not None
        lacks_bias = isinstance(self.module, _TAKES_BIAS) and (
            self.module.bias is None or _loans.is_created(self.module, "bias")
        )
        return _core.ParameterInfo(
            name=self.name,
            shape=tensor.shape,
            layer=self.kind,
            floating=tensor.is_floating_point(),
            pinned_to_f32=self.pinned_to_f32,
            kept_by_class=kept_by_class,
            may_gain_bias=lacks_bias and self.attribute == "weight",
            identity=id(tensor),
        )


def selectors_of(value: Selector | Iterable[Selector], argument: str) -> list[Selector]:
    items = (
        [value] if isinstance(value, str | type) or not isinstance(value, Iterable) else list(value)
    )
    for item in items:
        if not isinstance(item, str | type) or item == "":
            raise TypeError(f"{argument} takes parts of names and layer classes, not {item!r}.")
    return items


def components_of(target: Any) -> dict[str, nn.Module]:
    """A pipeline's models by name, or a model under the empty name."""
    if isinstance(target, nn.Module):
        return {"": getattr(target, "_orig_mod", target)}
    parts = getattr(target, "components", None)
    if not isinstance(parts, dict):
        raise TypeError(
            f"Expected a torch.nn.Module or a diffusers pipeline, not {type(target).__name__}."
        )
    return {
        name: getattr(part, "_orig_mod", part)
        for name, part in parts.items()
        if isinstance(part, nn.Module)
    }


def require_module(model: Any, call: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{call} takes a torch.nn.Module, such as pipe.transformer, not {type(model).__name__}."
        )
    return components_of(model)[""]


def _walk(
    module: nn.Module, prefix: str, pinned: tuple[str, ...], buffers: Buffers
) -> Iterator[Slot]:
    for list_name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        names = module.__dict__.get(list_name) or getattr(type(module), list_name, None) or ()
        pinned += tuple(f".{name}." for name in names)
    attributes = [name for name, tensor in module._parameters.items() if tensor is not None]
    if buffers != "none":
        unsaved = module._non_persistent_buffers_set if buffers == "saved" else set()
        attributes += [n for n, t in module._buffers.items() if t is not None and n not in unsaved]
    for attribute in attributes:
        name = prefix + attribute
        yield Slot(name, module, attribute, any(part in f".{name}." for part in pinned))
    for name, child in module._modules.items():
        if child is not None:  # torch.compile's wrapper is no part of a name
            yield from _walk(
                child, prefix if name == "_orig_mod" else f"{prefix}{name}.", pinned, buffers
            )


def slots_in(model: nn.Module, component: str, buffers: Buffers) -> Iterator[Slot]:
    return _walk(model, f"{component}." if component else "", (), buffers)


def slots_of(target: Any, *, buffers: Buffers = "none", created: bool = False) -> list[Slot]:
    """Every slot of a model or pipeline. `created` includes biases that only an adapter gave it."""
    return [
        slot
        for name, module in components_of(target).items()
        for slot in slots_in(module, name, buffers)
        if created or not _loans.is_created(slot.module, slot.attribute)
    ]


def group_tied(slots: Iterable[Slot]) -> list[list[Slot]]:
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.unadapted), []).append(slot)
    return list(groups.values())
