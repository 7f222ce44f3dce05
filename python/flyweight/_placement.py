"""Running a model or pipeline within memory budgets."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from flyweight import _boundaries, _core
from flyweight._slots import Selector, Slot, components_of, group_tied, selectors_of, slots_in
from flyweight._stored_tensor import StoredTensor, as_parameter, live_weight, wrap

Size = int | str
Device = str | int | torch.device

_ATTRIBUTE = "_flyweight_placement"


@dataclass(frozen=True)
class PlacedBlock:
    name: str
    component: str
    device: str
    """Where it runs."""
    home: str
    """Where it lives: "device", "host" or "file"."""
    streams: bool
    splits: bool
    """Whether it is a block proper, which may run on any device."""
    bytes: int


@dataclass(frozen=True)
class MemoryUse:
    name: str
    """A device, or "ram"."""
    budget_bytes: int
    weight_bytes: int
    fixed_bytes: int
    """Adapters, norms, biases and pinned tensors."""
    staging_bytes: int
    scratch_bytes: int
    reserve_bytes: int


@dataclass(frozen=True, repr=False)
class Plan:
    """Where each block lives and runs. Print it for a table."""

    blocks: list[PlacedBlock]
    memories: list[MemoryUse]
    components_give_way: bool
    table: str

    def __repr__(self) -> str:
        return self.table


@dataclass(frozen=True)
class _Settings:
    devices: list[tuple[str, int]]  # with their budgets
    ram: int | None
    reserve: int | None
    other_models: int | None
    blocks: list[Selector]
    pins: dict[str, str]


@dataclass
class _Placed:
    """The placement that a pipeline's models share. It is redone whenever their weights change."""

    settings: _Settings
    models: weakref.WeakValueDictionary[str, nn.Module] = field(
        default_factory=weakref.WeakValueDictionary
    )
    placement: _core.Placement | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Placed, (self.settings,)  # a copy of a model has a budget of its own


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


def _device_budgets(
    devices: Device | Sequence[Device] | None, vram: Size | Sequence[Size] | None
) -> list[tuple[str, int]]:
    if devices is None:
        devices = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    names = [_device_name(d) for d in ([devices] if isinstance(devices, Device) else devices)]
    gpus = [name for name in names if not name.startswith("cpu")]
    if isinstance(vram, list | tuple):
        if len(vram) not in (len(gpus), len(names)):
            raise ValueError(f"vram has {len(vram)} budgets for {len(gpus)} GPUs.")
        sizes = dict(zip(gpus if len(vram) == len(gpus) else names, vram, strict=True))
    elif vram is None:
        sizes = {name: torch.get_device_module(name).mem_get_info(name)[0] for name in gpus}
    elif gpus:
        sizes = dict.fromkeys(gpus, vram)
    else:
        raise ValueError("vram is a GPU's budget, and this runs on the CPU. Give ram instead.")
    return [(name, _bytes(sizes.get(name, 0), "vram")) for name in names]


def _block_names(models: Mapping[str, nn.Module], selectors: list[Selector]) -> set[str]:
    names = set()
    for selector in selectors:
        found = set()
        for component, model in models.items():
            for name, module in model.named_modules(prefix=component):
                if isinstance(selector, type) and isinstance(module, selector):
                    found.add(name)
                elif selector in (name, name.removeprefix(f"{component}.")):
                    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
                    found |= {f"{name}.{child}" for child in module._modules} if is_list else {name}
        if not found:
            raise ValueError(f"blocks={selector!r} matches no module.")
        names |= found
    return names


def _is_base_weight(slot: Slot) -> bool:
    return slot.is_layer_weight and "lora_" not in slot.name  # PEFT's factors stay trainable


def _describe(
    component: str, slot: Slot, settings: _Settings, counted: set[int]
) -> _core.ModelTensor:
    tensor = slot.tensor
    pinned = next((device for part, device in settings.pins.items() if part in slot.name), "")
    is_new = id(tensor) not in counted
    counted.add(id(tensor))
    if isinstance(tensor, StoredTensor) or (is_new and _is_base_weight(slot)):
        return _core.ModelTensor(slot.name, component, slot.kind, live_weight(tensor), 0, pinned)
    size = tensor.nbytes if is_new else 0
    return _core.ModelTensor(slot.name, component, slot.kind, None, size, pinned)


def _take_stock(
    models: Mapping[str, nn.Module], settings: _Settings
) -> tuple[list[Slot], list[_core.ModelTensor], _core.Inventory]:
    owned = [
        (name, slot)
        for name, model in models.items()
        for slot in slots_in(model, name, buffers="all")
    ]
    counted: set[int] = set()
    tensors = [_describe(name, slot, settings, counted) for name, slot in owned]
    return (
        [slot for _, slot in owned],
        tensors,
        _core.Inventory(tensors, _block_names(models, settings.blocks)),
    )


def _store_for_transfer(slots: list[Slot]) -> None:
    """Only stored weights can be brought to a GPU for each use, and they start from the host."""
    for group in group_tied(filter(_is_base_weight, slots)):
        tensor = group[0].tensor
        cell = live_weight(tensor).cell
        if not isinstance(tensor, StoredTensor) or cell.weight.on_accelerator:
            host = cell.weight if tensor.is_meta else cell.weight.to(torch.device("cpu"))
            parameter = as_parameter(
                _core.LiveWeight(_core.WeightCell(host, cell.requested)), tensor.dtype
            )
            for slot in group:
                slot.replace(parameter)


def _move(slot: Slot, device: torch.device) -> None:
    tensor = slot.tensor
    if isinstance(tensor, StoredTensor):
        if tensor.device != live_weight(tensor).stored.device:
            tensor.data = wrap(live_weight(tensor), tensor.dtype)
    elif not tensor.is_meta and (tensor.device.type != "cpu" or device.type != "cpu"):
        tensor.data = tensor.data.to(device)


def _set_boundaries(component: str, model: nn.Module, plan: Plan, pinned: list[Slot]) -> None:
    _boundaries.remove_boundaries(model)
    modules = dict(model.named_modules(prefix=component))
    groups = [b for b in plan.blocks if b.component == component and b.name in modules]
    blocks = {modules[b.name]: torch.device(b.device) for b in groups if b.splits}
    for module in {slot.module for slot in pinned} & set(modules.values()):
        _boundaries.hold_in_place(
            module, frozenset(s.attribute for s in pinned if s.module is module)
        )
    for module in blocks:
        _boundaries.hold_in_place(module)
    first = torch.device(model.__dict__[_ATTRIBUTE].settings.devices[0][0])
    if set(blocks.values()) - {first}:
        _boundaries.add_boundaries(
            model, blocks, [modules[b.name] for b in groups if not b.splits], first
        )


def _carry_out(placed: _Placed) -> Plan:
    """Plans first, so that a refusal changes nothing."""
    settings, models = placed.settings, dict(placed.models)
    slots, tensors, inventory = _take_stock(models, settings)
    for part in settings.pins:
        if not any(part in slot.name for slot in slots):
            raise ValueError(f"pin={part!r} matches no tensor.")
    if placed.placement is not None and settings.ram is None:
        placed.placement.drain()  # what it holds is available too
    ram = inventory.default_ram_bytes() if settings.ram is None else settings.ram
    decided = inventory.plan(settings.devices, ram, settings.reserve, settings.other_models)
    facts = json.loads(decided.json())
    plan = Plan(
        [PlacedBlock(**b) for b in facts["blocks"]],
        [MemoryUse(**m) for m in facts["memories"]],
        facts["components_give_way"],
        decided.text(),
    )

    if any(not name.startswith("cpu") for name, _ in settings.devices):
        _store_for_transfer(slots)
        slots, tensors, inventory = _take_stock(models, settings)
    placed.placement = _core.Placement(tensors, inventory, decided)
    for slot, block in zip(slots, inventory.block_of, strict=True):
        _move(slot, torch.device(plan.blocks[block].device))
    pinned = [slot for slot in slots if any(part in slot.name for part in settings.pins)]
    for component, model in models.items():
        model.__dict__[_ATTRIBUTE] = placed
        _set_boundaries(component, model, plan, pinned)
    return plan


def _placements_of(target: Any) -> list[_Placed]:
    found = {}
    for name, model in components_of(target).items():
        if (placed := model.__dict__.get(_ATTRIBUTE)) is not None:
            if model not in placed.models.values():  # it is a copy
                placed.models[
                    name if name not in placed.models else f"model_{len(placed.models)}"
                ] = model
            found[id(placed)] = placed
    return list(found.values())


def is_placed(target: Any) -> bool:
    return bool(_placements_of(target))


def replan(target: Any) -> None:
    """Fits the budgets again, after weights or adapters have changed."""
    for placed in _placements_of(target):
        with torch.inference_mode(False):
            _carry_out(placed)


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
    optional = {"ram": ram, "reserve": reserve, "other_models": other_models}
    sizes = [None if size is None else _bytes(size, name) for name, size in optional.items()]
    pins = {part: _device_name(device) for part, device in (pin or {}).items()}
    settings = _Settings(
        _device_budgets(devices, vram),
        sizes[0],
        sizes[1],
        sizes[2],
        selectors_of(blocks, "blocks"),
        pins,
    )
    models, earlier = components_of(model), _placements_of(model)
    if ram is None:
        drain(model)
    with torch.inference_mode(False):
        plan = _carry_out(_Placed(settings, weakref.WeakValueDictionary(models)))
    for placed in earlier:
        for name in [name for name, other in placed.models.items() if other in models.values()]:
            del placed.models[name]
    return plan


def drain(model: Any) -> None:
    """Waits for a placed model's transfers, then frees their buffers and threads, and every weight
    that can be read again. The model still runs."""
    for placed in _placements_of(model):
        if placed.placement is not None:
            placed.placement.drain()
