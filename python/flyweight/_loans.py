"""While adapters act on a parameter, its module holds a stand-in, and the parameter waits here.

Each module gets a stand-in of its own, so an adapter never leaks into a layer that is tied to it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from flyweight import _core
from flyweight._stored_tensor import StoredTensor, as_parameter, live_weight, stored_weight, wrap

_ATTRIBUTE = "_flyweight_loans"


@dataclass
class _Loans:
    hooks: list[RemovableHandle]
    waiting: dict[str, Tensor | None] = field(default_factory=dict)  # None for a created bias


def _waiting(module: nn.Module) -> dict[str, Tensor | None]:
    loans: _Loans | None = module.__dict__.get(_ATTRIBUTE)
    return loans.waiting if loans else {}


def _stand_in(module: nn.Module, attribute: str) -> Tensor:
    tensor = module._parameters[attribute]
    assert tensor is not None
    return tensor


def is_on_loan(module: nn.Module, attribute: str) -> bool:
    return attribute in _waiting(module)


def is_created(module: nn.Module, attribute: str) -> bool:
    return is_on_loan(module, attribute) and unadapted(module, attribute) is None


def unadapted(module: nn.Module, attribute: str) -> Tensor | None:
    return _waiting(module)[attribute]


def _leave_out_live_adapters(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for attribute, original in _waiting(module).items():
        tensor = _stand_in(module, attribute)
        if original is None and live_weight(tensor).merged is None:
            del state[prefix + attribute]
        else:
            bare = _core.LiveWeight(_core.WeightCell(stored_weight(tensor)))
            state[prefix + attribute] = wrap(bare, tensor.dtype)


def _supply_created_biases(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for attribute in _waiting(module):
        if is_created(module, attribute):
            state.setdefault(prefix + attribute, torch.zeros(_stand_in(module, attribute).shape))


def _put_stand_in(
    module: nn.Module, attribute: str, live: _core.LiveWeight, dtype: torch.dtype
) -> None:
    stand_in: Any = as_parameter(live, dtype)
    stand_in._stands_for = unadapted(module, attribute)
    module._parameters[attribute] = stand_in


def _on_assignment(module: nn.Module, attribute: str, new: Tensor) -> Tensor | None:
    """Keeps `tie_weights` and `load_state_dict(assign=True)` from dropping or leaking adapters."""
    original = getattr(new, "_stands_for", None)
    current = module._parameters.get(attribute)
    if not is_on_loan(module, attribute):
        return current if original is not None and original is current else None
    if new is not current and not is_created(module, attribute):
        new = new if original is None else original
        if list(new.shape) != live_weight(_stand_in(module, attribute)).cell.weight.shape:
            raise RuntimeError(f"Remove the adapters from this {attribute} before resizing it.")
        replace_unadapted(module, attribute, new)
    return _stand_in(module, attribute)


register_module_parameter_registration_hook(_on_assignment)  # type: ignore[arg-type]


def borrow(module: nn.Module, attribute: str) -> _core.LiveWeight:
    """The weight for adapters to edit. A bias that the layer lacks starts as zeros."""
    if not is_on_loan(module, attribute):
        original = module._parameters[attribute]
        weight = module._parameters.get("weight")
        if original is not None:
            source: Tensor = original
        else:
            assert weight is not None
            source = torch.zeros(
                len(weight), dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device
            )
        cell = live_weight(source).cell
        live = _core.LiveWeight(cell.holding(cell.weight))
        if _ATTRIBUTE not in module.__dict__:
            module.__dict__[_ATTRIBUTE] = _Loans(
                [
                    module.register_state_dict_post_hook(_leave_out_live_adapters),
                    module.register_load_state_dict_pre_hook(_supply_created_biases),
                ]
            )
        _waiting(module)[attribute] = original
        _put_stand_in(module, attribute, live, source.dtype)
    return live_weight(_stand_in(module, attribute))


def replace_unadapted(module: nn.Module, attribute: str, tensor: Tensor) -> None:
    live = live_weight(_stand_in(module, attribute))
    live.cell.become(live_weight(tensor).cell)
    live.unmerge()
    _waiting(module)[attribute] = tensor
    _put_stand_in(module, attribute, live.to(tensor.device), tensor.dtype)


def settle(module: nn.Module, attribute: str) -> None:
    """Follows a change of edits: a new shape, or the parameter back if no edit is left."""
    if not is_on_loan(module, attribute):
        return
    stand_in = _stand_in(module, attribute)
    live = live_weight(stand_in)
    if tuple(live.shape) != stand_in.shape:
        _put_stand_in(module, attribute, live, stand_in.dtype)
        for width in ("in_features", "in_channels"):
            if hasattr(module, width):
                setattr(module, width, getattr(module, width) * live.shape[1] // stand_in.shape[1])
    if live.edit_count:
        return
    original = _waiting(module).pop(attribute)
    if original is not None:
        original = _caught_up(original, live.cell, stand_in.dtype)
    module._parameters[attribute] = original  # type: ignore[assignment]
    if not _waiting(module):
        for hook in module.__dict__.pop(_ATTRIBUTE).hooks:
            hook.remove()


def _caught_up(original: Tensor, cell: _core.WeightCell, dtype: torch.dtype) -> Tensor:
    """The waiting parameter, with the casts, moves and writes that its stand-in received."""
    weight = cell.weight
    if isinstance(original, StoredTensor):
        if original.dtype != dtype or original.device != weight.device:
            original.data = wrap(_core.LiveWeight(cell), dtype)
        live_weight(original).cell.become(cell)
    elif original.is_meta != (weight.device.type == "meta"):
        return nn.Parameter(weight.decode(dtype), original.requires_grad)
    elif original.dtype != dtype or not weight.is_memory_of(original):
        original.data = weight.decode(dtype)
    return original
