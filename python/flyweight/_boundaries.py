"""What keeps a model working when its blocks run on different devices."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def _map_tensors(move: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Lists and dicts are updated in place, since a block may write to them for its caller."""
    if isinstance(value, Tensor):
        return move(value)
    if isinstance(value, list | dict):
        for key in list(range(len(value)) if isinstance(value, list) else value):
            if (moved := _map_tensors(move, value[key])) is not value[key]:
                value[key] = moved
    elif isinstance(value, tuple):
        items = [_map_tensors(move, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        moved = _map_tensors(move, dict(fields))
        if any(moved[name] is not fields[name] for name in fields):
            value = copy.copy(value)
            for name in fields:
                object.__setattr__(value, name, moved[name])
    return value


class _Crossings(threading.local):
    """Copies made in this pass, so that what every block receives crosses each boundary once."""

    def __init__(self) -> None:
        self.copies: dict[tuple[int, int, torch.device], tuple[weakref.ref[Tensor], Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Crossings, ()

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device:
            return tensor
        # An inference tensor does not tell when it has been written to.
        if (
            torch.compiler.is_compiling()
            or tensor.is_inference()
            or torch.is_inference_mode_enabled()
        ):
            return tensor.to(device)
        key = (id(tensor), tensor._version, device)
        source, moved = self.copies.get(key, (None, tensor))
        if source is None or source() is not tensor or moved._version != 0:
            moved = tensor.to(device)
            self.copies[key] = (weakref.ref(tensor), moved)
        return moved


@dataclasses.dataclass
class _Arrive:
    """A hook that brings a module's arguments to it: to `device`, or to where its tensors are."""

    crossings: _Crossings
    device: torch.device | None

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        device = self.device or next(module.parameters()).device
        return _map_tensors(lambda tensor: self.crossings.move(tensor, device), arguments)


@dataclasses.dataclass
class _Return:
    """A hook that brings a module's result to the first device, and ends the pass."""

    crossings: _Crossings
    device: torch.device

    def __call__(self, module: nn.Module, arguments: Any, result: Any) -> Any:
        self.crossings.copies.clear()
        return _map_tensors(lambda tensor: tensor.to(self.device), result)


class _KeepDevice:
    """Takes the place of a module's `_apply`: `.to()` changes its types, and not its places."""

    def __init__(self, module: nn.Module, attributes: frozenset[str] | None) -> None:
        self._module = weakref.ref(module)
        self._attributes = attributes  # None for all that is in it

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeepDevice, (self._module(), self._attributes)

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = self._module()
        assert module is not None
        held = {id(getattr(module, name)) for name in self._attributes or ()}

        def convert_in_place(tensor: Tensor) -> Tensor:
            if self._attributes is None or id(tensor) in held:
                probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if probe.device != tensor.device:
                    return tensor.to(probe.dtype)
            return convert(tensor)

        result: nn.Module = type(module)._apply(module, convert_in_place, recurse)
        return result


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def remove_boundaries(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module.__dict__.get("_apply"), _KeepDevice):
            del module.__dict__["_apply"]
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Arrive | _Return)]:
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


def hold_in_place(module: nn.Module, attributes: frozenset[str] | None = None) -> None:
    module.__dict__["_apply"] = _KeepDevice(module, attributes)


def add_boundaries(
    model: nn.Module,
    blocks: Mapping[nn.Module, torch.device],
    others: list[nn.Module],
    first: torch.device,
) -> None:
    """`blocks` are in order. `others` are the modules outside them."""
    crossings = _Crossings()
    for module, device in [*blocks.items(), *((module, None) for module in others)]:
        for part in _callable_parts(module):
            if device is not None or next(part.parameters(), None) is not None:
                part.register_forward_pre_hook(
                    _Arrive(crossings, device), with_kwargs=True, prepend=True
                )
    for module in (_callable_parts(list(blocks)[-1])[-1], model):
        module.register_forward_hook(_Return(crossings, first), always_call=True)
