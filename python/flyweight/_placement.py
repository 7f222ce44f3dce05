"""Making a plan for models, carrying it out, and following changes to them."""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from flyweight import _boundaries, _core
from flyweight._nesting import enlist, nested_with
from flyweight._slots import Selector, Slot, components_of, group_tied, slots_in
from flyweight._stored_tensor import StoredTensor, live_weight, stored_parameter, wrap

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
class Settings:
    devices: list[tuple[str, int]]  # with their budgets
    ram: int | None
    reserve: int | None
    other_models: int | None
    blocks: list[Selector]
    pins: dict[str, str]


@dataclass
class _Placed:
    """The placement that a pipeline's models share. It is redone whenever their weights change."""

    settings: Settings
    models: weakref.WeakValueDictionary[str, nn.Module] = field(
        default_factory=weakref.WeakValueDictionary
    )
    placement: _core.Placement | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Placed, (self.settings,)  # a copy of a model has a budget of its own


def block_names(models: Mapping[str, nn.Module], selectors: list[Selector]) -> set[str]:
    names = set()
    for component, model in models.items() if selectors else ():
        for name, module in model.named_modules(prefix=component):
            if any(isinstance(s, type) and isinstance(module, s) for s in selectors):
                names.add(name)
            elif name in selectors or name.removeprefix(f"{component}.") in selectors:
                is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
                names |= {f"{name}.{child}" for child in module._modules} if is_list else {name}
    return names


def _is_base_weight(slot: Slot) -> bool:
    return slot.is_layer_weight and "lora_" not in slot.name  # PEFT's factors stay trainable


def _describe(
    component: str, slot: Slot, settings: Settings, counted: set[int]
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
    models: Mapping[str, nn.Module], settings: Settings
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
        _core.Inventory(tensors, block_names(models, settings.blocks)),
    )


def _store_for_transfer(slots: list[Slot]) -> None:
    """Only stored weights can be brought to a GPU for each use, and they start from the host."""
    for group in group_tied(filter(_is_base_weight, slots)):
        tensor = group[0].tensor
        cell = live_weight(tensor).cell
        if not isinstance(tensor, StoredTensor) or cell.weight.on_accelerator:
            host = cell.weight if tensor.is_meta else cell.weight.to(torch.device("cpu"))
            parameter = stored_parameter(cell.holding(host), tensor.dtype)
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


def _replan_after_loading(model: nn.Module, incompatible_keys: Any) -> None:
    replan(model)


@torch.inference_mode(False)
def _carry_out(placed: _Placed) -> Plan:
    """Plans first, so that a refusal changes nothing."""
    settings, models = placed.settings, dict(placed.models)
    slots, tensors, inventory = _take_stock(models, settings)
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
        if _ATTRIBUTE not in model.__dict__:
            model.register_load_state_dict_post_hook(_replan_after_loading)
        model.__dict__[_ATTRIBUTE] = placed
        enlist(model)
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


def _placements_affected(target: Any) -> list[_Placed]:
    """A model with no placement of its own may be a part of a placed one, or have placed parts."""
    found = _placements_of(target)
    for model in components_of(target).values():
        if _ATTRIBUTE not in model.__dict__:
            for other in nested_with(model, lambda m: _ATTRIBUTE in m.__dict__):
                found += _placements_of(other)
    return list({id(placed): placed for placed in found}.values())


def is_placed(target: Any) -> bool:
    return bool(_placements_affected(target))


def replan(target: Any) -> None:
    """Fits the budgets again, after weights or adapters have changed."""
    for placed in _placements_affected(target):
        _carry_out(placed)


def start_placement(target: Any, settings: Settings) -> Plan:
    models, earlier = components_of(target), _placements_of(target)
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
