"""`place`: from what a user asks for to a placement."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from flyweight import _core
from flyweight._adapter_state import refresh_adapters
from flyweight._placement import Plan, Settings, block_names, drain, start_placement
from flyweight._slots import Selector, components_of, selectors_of, slots_of
from flyweight._stored_tensor import StoredTensor, stored_weight

Size = int | str
Device = str | int | torch.device


def _bytes(size: Size, argument: str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | float | str):
        raise TypeError(f"{argument} is a size such as '6GiB', or a number of bytes, not {size!r}.")
    return _core.parse_size(size if isinstance(size, str) else f"{size:f}")


def _device_name(device: Device) -> str:
    try:
        chosen = torch.device(device)
        return str(chosen if chosen.type == "cpu" else torch.empty(0, device=chosen).device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used here: {error}") from error


def _free_bytes(model: Any, device: str) -> int:
    """What a GPU has free, and what the model has of it already."""
    drain(model)
    torch.accelerator.empty_cache()
    own = {
        id(t): t.stored_bytes if isinstance(t, StoredTensor) else t.nbytes
        for slot in slots_of(model)
        if str((t := slot.tensor).device) == device
        and not (isinstance(t, StoredTensor) and stored_weight(t).placed)
    }
    free: int = torch.get_device_module(device).mem_get_info(device)[0]
    return free + sum(own.values())


def _device_budgets(
    model: Any, devices: Device | Sequence[Device] | None, vram: Size | Sequence[Size] | None
) -> list[tuple[str, int]]:
    if devices is None:
        devices = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    names = [_device_name(d) for d in ([devices] if isinstance(devices, Device) else devices)]
    if vram is None:
        sizes = [_free_bytes(model, name) for name in names if not name.startswith("cpu")]
    else:
        given: Any = vram if isinstance(vram, list | tuple) else [vram]
        sizes = [_bytes(size, "vram") for size in given]
    return list(zip(names, _core.device_bytes(names, sizes), strict=True))


def place(
    model: Any,
    *,
    devices: Device | Sequence[Device] | None = None,
    vram: Size | Sequence[Size] | None = None,
    ram: Size | None = None,
    reserve: Size | None = None,
    other_models: Size | None = None,
    blocks: Selector | Iterable[Selector] = (),
    pin: Mapping[str, Device] | None = None,
) -> Plan:
    """Runs a model or pipeline within budgets, streaming the weights that do not fit.

    `vram` is each GPU's budget, or a list of them, and `ram` the host's; they default to what is
    free. `reserve` is for activations, and `other_models` is left on the first of several GPUs.
    `blocks` names the modules or classes that may be split over `devices`, and `pin` maps parts of
    tensors' names to the device on which they stay. The plan follows later changes to the model.
    """
    selectors = selectors_of(blocks, "blocks")
    for selector in selectors:
        if not block_names(components_of(model), [selector]):
            raise ValueError(f"blocks={selector!r} matches no module.")
    for part in pin or {}:
        if not any(part in slot.name for slot in slots_of(model, buffers="all")):
            raise ValueError(f"pin={part!r} matches no tensor.")
    settings = Settings(
        devices=_device_budgets(model, devices, vram),
        ram=None if ram is None else _bytes(ram, "ram"),
        reserve=None if reserve is None else _bytes(reserve, "reserve"),
        other_models=None if other_models is None else _bytes(other_models, "other_models"),
        blocks=selectors,
        pins={part: _device_name(device) for part, device in (pin or {}).items()},
    )
    if ram is None:
        drain(model)
    plan = start_placement(model, settings)
    refresh_adapters(model)  # weights that were on a GPU have been replaced by ones on the host
    return plan
