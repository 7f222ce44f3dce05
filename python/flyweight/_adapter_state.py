"""What a model remembers of its adapters.

Each model keeps its own entries, so a pipeline's stack and its transformer's always agree, and a
deep copy or a pickle of a model brings its adapters along.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import nn

from flyweight import _core, _loans
from flyweight._adapter_source import Progress
from flyweight._nesting import enlist, nested_with
from flyweight._placement import is_placed, replan
from flyweight._reports import AdapterReport
from flyweight._slots import Slot, components_of
from flyweight._stored_tensor import live_weight

Rounding = Literal["stochastic", "nearest"]

_PROJECTION = re.compile(r"(.*?)\.?(to_[qkv]|add_[qkv]_proj)\.(weight|bias)")
STATE_ATTRIBUTE = "_flyweight_adapters"


@dataclass
class Entry:
    """One adapter on one model."""

    report: AdapterReport
    strength: _core.Strength  # shared with its edits
    places: dict[str, tuple[nn.Module, str]]  # module and attribute, by name within the model
    path: Path | None
    version: object  # of the source and the key converter
    bound_to: list[int]  # the ids of the models that it was matched against
    attentions: list[nn.Module]  # whose q, k or v it changes
    order: int
    prefix: str = ""  # that the names had when the adapter was added


@dataclass
class State:
    entries: dict[str, Entry] = field(default_factory=dict)
    merged: bool = False
    rounding: Rounding | None = None

    def weights(self) -> dict[str, _core.LiveWeight]:
        return {
            name: live_weight(getattr(module, attribute))
            for entry in self.entries.values()
            for name, (module, attribute) in entry.places.items()
        }

    def refresh(self) -> None:
        weights = self.weights()
        for entry in self.entries.values():
            _core.update_siblings({entry.prefix + name: weights[name] for name in entry.places})
        self.sync_merged()

    def sync_merged(self, progress: Progress | None = None) -> _core.MergeQuality:
        if not self.merged:
            for weight in self.weights().values():
                weight.unmerge()
        return _core.merge_all(self.weights() if self.merged else {}, self.rounding, progress)


def state_of(model: nn.Module) -> State:
    state: State = model.__dict__.setdefault(STATE_ATTRIBUTE, State())
    enlist(model)
    return state


def states_within(target: Any) -> list[tuple[nn.Module, State]]:
    """A stack also covers the adapters that were added to parts of its target."""
    modules = (module for model in components_of(target).values() for module in model.modules())
    return [(module, state_of(module)) for module in modules if STATE_ATTRIBUTE in module.__dict__]


def merged_around(target: Any) -> list[State]:
    """The merged stacks of models that contain the target, or that it contains."""

    def is_merged(model: nn.Module) -> bool:
        return STATE_ATTRIBUTE in model.__dict__ and state_of(model).merged

    return [state_of(model) for model in nested_with(target, is_merged)]


def refresh_adapters(target: Any) -> None:
    """Brings adapters up to date after the base weights beneath them have been replaced."""
    nested = nested_with(target, lambda model: STATE_ATTRIBUTE in model.__dict__)
    models = dict.fromkeys([model for model, _ in states_within(target)] + nested)
    # Merged ones go last, because a live one unmerges the weights that they share.
    states = sorted(map(state_of, models), key=lambda state: state.merged)
    for state in states:
        state.refresh()
    if any(state.merged for state in states):
        replan(target)


@contextmanager
def replacing_weights(target: Any, slots: list[Slot]) -> Iterator[None]:
    """The body replaces base weights, and adapters and placement follow. If the new weights do not
    fit a placed model's budgets, the old ones come back."""

    before = [(slot, slot.unadapted) for slot in slots] if is_placed(target) else []
    try:
        yield
        replan(target)  # first, so that merging keeps nothing that has no place
        refresh_adapters(target)
    except BaseException:
        for slot, tensor in before:
            assert tensor is not None
            slot.replace(tensor)
        replan(target)
        refresh_adapters(target)
        raise


def refuse_fused(entry: Entry) -> None:
    if any(getattr(attention, "fused_projections", False) for attention in entry.attentions):
        raise RuntimeError(
            f"{entry.report.name} acts on projections that diffusers has copied into fused ones. "
            "Call unfuse_qkv_projections() first, and fuse them again afterwards."
        )


def attentions_around(models: Mapping[str, nn.Module], parameters: list[str]) -> list[nn.Module]:
    paths = {found[1] for name in parameters if (found := _PROJECTION.fullmatch(name))}
    modules = (item for name, model in models.items() for item in model.named_modules(prefix=name))
    return [module for name, module in modules if name in paths] if paths else []


def settle_entry(model: nn.Module, entry: Entry) -> None:
    for module, attribute in entry.places.values():
        _loans.settle(module, attribute)
    # diffusers' control pipelines size their latents from the config.
    embedder = getattr(model, "x_embedder", None)
    if (
        "x_embedder.weight" in entry.places
        and hasattr(model, "register_to_config")
        and isinstance(embedder, nn.Linear)
    ):
        model.register_to_config(in_channels=embedder.in_features)  # type: ignore[operator]


def detach(model: nn.Module, entry: Entry) -> None:
    for module, attribute in entry.places.values():
        if _loans.is_on_loan(module, attribute):
            live_weight(getattr(module, attribute)).remove_edits(entry.strength)
    settle_entry(model, entry)
