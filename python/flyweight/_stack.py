"""The adapters on a model or pipeline.

Each model keeps its own entries, so a pipeline's stack and its transformer's always agree, and a
deep copy or a pickle of a model brings its adapters along.
"""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from flyweight import _core, _loans
from flyweight._adapter_source import AdapterSource, KeyConverter, Progress
from flyweight._paths import PathLike
from flyweight._reports import AdapterReport, AdapterWarning, MergeReport
from flyweight._slots import components_of, slots_of
from flyweight._stored_tensor import live_weight

Rounding = Literal["stochastic", "nearest"]

_ATTRIBUTE = "_flyweight_adapters"


@dataclass
class _Entry:
    """One adapter on one model."""

    report: AdapterReport
    strength: Tensor  # shared with its edits
    places: dict[str, tuple[nn.Module, str]]  # module and attribute, by name within the model
    path: Path | None
    version: object
    order: int
    prefix: str = ""  # that the names had when the adapter was added


@dataclass
class _State:
    entries: dict[str, _Entry] = field(default_factory=dict)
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
            as_bound = {entry.prefix + name: weights[name] for name in entry.places}
            for weight in as_bound.values():
                weight.update_siblings(as_bound)
        self.sync_merged()

    def sync_merged(self, progress: Progress | None = None) -> _core.MergeQuality:
        if not self.merged:
            for weight in self.weights().values():
                weight.unmerge()
        return _core.merge_all(self.weights() if self.merged else {}, self.rounding, progress)


def _state_of(model: nn.Module) -> _State:
    state: _State = model.__dict__.setdefault(_ATTRIBUTE, _State())
    return state


def refresh_adapters(target: Any) -> None:
    """Brings adapters up to date after the base weights beneath them have been replaced."""
    for component in components_of(target).values():
        for module in component.modules():
            if _ATTRIBUTE in module.__dict__:
                _state_of(module).refresh()


def _settle(model: nn.Module, entry: _Entry) -> None:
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


def _detach(model: nn.Module, entry: _Entry) -> None:
    for module, attribute in entry.places.values():
        if _loans.is_on_loan(module, attribute):
            live_weight(getattr(module, attribute)).remove_edits(entry.strength)
    _settle(model, entry)


def _as_strength(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"A strength is a number, not {value!r}.")
    _core.make_strength(float(value))  # refuses what f32 cannot hold
    return float(value)


class AdapterStack(Mapping[str, AdapterReport]):
    """Maps the name of each adapter to its report, in the order in which they apply.

    A call that fails or is interrupted leaves the model as it was.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    def add(
        self,
        source: PathLike | Mapping[str, Any],
        strength: float = 1.0,
        name: str | None = None,
        *,
        strict: bool = False,
        convert_key: KeyConverter | None = None,
        search_paths: PathLike | Iterable[PathLike] = (),
        progress: Progress | None = None,
    ) -> AdapterReport:
        """Adds a file, a PEFT folder, a hub reference, a dict of tensors or a ComfyUI patch table.

        Skipped tensors give one warning, or an error if `strict`. Adding the same file again only
        sets its strength, and a patch table replaces the one before. `progress(done, total)` is
        called as layers are read.
        """
        strength = _as_strength(strength)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"An adapter's name is a string, not {name!r}.")
        folders = [search_paths] if isinstance(search_paths, str | os.PathLike) else search_paths
        origin = AdapterSource(source, folders)
        name = self._choose_name(origin, name)
        earlier = self._entries(name)
        if (
            earlier
            and earlier[0][1].version == origin.version
            and convert_key is None
            and not strict
        ):
            self.set_strength(name, strength)
            return self[name]
        if earlier and origin.is_empty_table:
            emptied = replace(
                self[name], applied=[], skipped={}, parameters=[], details="no patches"
            )
            self.remove(name)
            return emptied

        slots = slots_of(self._target)
        models = components_of(self._target)
        bound = origin.read(convert_key, progress).bind(
            [slot.describe() for slot in slots], list(models), strict
        )
        report = _public_report(bound.report, name, origin.reference, strength)
        if problems := bound.report.problems():
            warnings.warn(f"{name} does not apply in full:{problems}", AdapterWarning, stacklevel=2)

        modules = {slot.name.rpartition(".")[0]: slot.module for slot in slots}
        places = {
            full: (modules[full.rpartition(".")[0]], full.rpartition(".")[2])
            for full in report.parameters
        }
        order = max((entry.order for _, entry in self._entries()), default=0) + 1
        entry = _Entry(
            report, _core.make_strength(strength), places, origin.path, origin.version, order
        )
        with self._replacing(earlier, self._split(entry)), torch.inference_mode(False):
            bound.attach(
                entry.strength, {full: _loans.borrow(*place) for full, place in places.items()}
            )
        return report

    def set_strength(self, name: str | Mapping[str, float], strength: float | None = None) -> None:
        """Sets one strength, or a dict of them, all or none. Merged weights are merged again."""
        if isinstance(name, Mapping) and strength is not None:
            raise TypeError("Give a name and a strength, or a dict of strengths alone.")
        wanted = name if isinstance(name, Mapping) else {name: strength}
        changes = [
            (entry, _as_strength(value))
            for n, value in wanted.items()
            for _, entry in self._require(n)
        ]
        before = [(entry, entry.report.strength) for entry, _ in changes]
        try:
            self._write_strengths(changes)
        except BaseException:
            self._write_strengths(before)
            raise

    def remove(self, name: str) -> None:
        """Takes an adapter off. Weights that no other adapter touches return bit for bit."""
        with self._replacing(self._require(name), []):
            pass

    def clear(self) -> None:
        """Takes every adapter off."""
        with self._replacing(self._entries(), []):
            pass

    def merge(
        self, rounding: Rounding | None = None, *, progress: Progress | None = None
    ) -> MergeReport:
        """Rounds the whole stack into the weights, now and as it changes, until `unmerge`.

        By default rounding is stochastic, so that a delta smaller than a step survives on average.
        """
        _core.merge_all({}, rounding, None)  # refuses an unknown rounding
        states = [_state_of(model) for model in components_of(self._target).values()]
        before = [(state.merged, state.rounding) for state in states]
        try:
            qualities = self._set_modes(states, [(True, rounding)] * len(states), progress)
        except BaseException:
            self._set_modes(states, before)
            raise
        total = sum(qualities[1:], qualities[0])
        return MergeReport(
            sum(len(state.weights()) for state in states), total.kept, total.noise, total.text()
        )

    def unmerge(self) -> None:
        """Makes the stack live again, over the original weights."""
        states = [_state_of(model) for model in components_of(self._target).values()]
        self._set_modes(states, [(False, None)] * len(states))

    @property
    def merged(self) -> bool:
        return any(state.merged for _, state in self._states())

    def cache_key(self) -> tuple[Any, ...]:
        """Equal for two stacks that give the same weights from the same base."""
        entries = [self._entries(name)[0][1] for name in self]
        modes = tuple(
            (state.merged, state.rounding) for _, state in self._states() if state.entries
        )
        return (*((e.report.reference, e.version, e.report.strength) for e in entries), modes)

    def __getitem__(self, name: str) -> AdapterReport:
        return self._require(name)[0][1].report

    def __iter__(self) -> Iterator[str]:
        entries = sorted((entry for _, entry in self._entries()), key=lambda entry: entry.order)
        return iter(dict.fromkeys(entry.report.name for entry in entries))

    def __len__(self) -> int:
        return len({entry.report.name for _, entry in self._entries()})

    def __repr__(self) -> str:
        mode = "merged" if self.merged else "live"
        return "\n".join([f"{len(self)} adapters, {mode}", *map(repr, self.values())])

    def _states(self) -> list[tuple[nn.Module, _State]]:
        models = components_of(self._target).values()
        return [(model, _state_of(model)) for model in models if _ATTRIBUTE in model.__dict__]

    def _entries(self, name: str | None = None) -> list[tuple[nn.Module, _Entry]]:
        return [
            (model, entry)
            for model, state in self._states()
            for entry in state.entries.values()
            if name in (None, entry.report.name)
        ]

    def _require(self, name: str) -> list[tuple[nn.Module, _Entry]]:
        if not isinstance(name, str) or not (entries := self._entries(name)):
            raise KeyError(f"There is no adapter called {name!r}. The stack has {list(self)}.")
        return entries

    def _choose_name(self, origin: AdapterSource, name: str | None) -> str:
        def is_free(candidate: str) -> bool:
            return all(entry.path == origin.path for _, entry in self._entries(candidate))

        if name is not None and not is_free(name):
            raise ValueError(
                f"Another adapter is called {name!r}. Remove it, or choose another name."
            )
        if name is not None:
            return name
        stem = origin.default_name
        numbered = (stem if n == 1 else f"{stem}-{n}" for n in itertools.count(1))
        # Dicts of tensors cannot be told apart, so each unnamed one is a new adapter.
        comparable = origin.path is not None or origin.is_table
        return next(n for n in numbered if (is_free(n) if comparable else n not in self))

    def _split(self, entry: _Entry) -> list[tuple[nn.Module, _Entry]]:
        """An entry for each model that the adapter touches, with names within that model."""
        parts = []
        for component, model in components_of(self._target).items():
            prefix = f"{component}." if component else ""
            places = {
                n.removeprefix(prefix): p for n, p in entry.places.items() if n.startswith(prefix)
            }
            if places:
                parts.append((model, replace(entry, places=places, prefix=prefix)))
        return parts

    @contextmanager
    def _replacing(
        self, old: list[tuple[nn.Module, _Entry]], new: list[tuple[nn.Module, _Entry]]
    ) -> Iterator[None]:
        """Takes `old` off once the body has attached `new`, or takes `new` off if that fails."""
        try:
            for _, entry in old:
                _core.write_strength(entry.strength, 0)  # as good as gone, and easy to undo
            yield
            for model, entry in new:
                _settle(model, entry)
                _state_of(model).entries[entry.report.name] = entry
            self._sync_merged()
        except BaseException:
            for model, entry in old:
                _core.write_strength(entry.strength, entry.report.strength)
                _state_of(model).entries[entry.report.name] = entry
            self._take_off(new)
            raise
        self._take_off(old)

    def _take_off(self, entries: list[tuple[nn.Module, _Entry]]) -> None:
        for model, entry in entries:
            _detach(model, entry)
            if _state_of(model).entries.get(entry.report.name) is entry:
                del _state_of(model).entries[entry.report.name]
        self._sync_merged()

    def _write_strengths(self, changes: list[tuple[_Entry, float]]) -> None:
        for entry, value in changes:
            _core.write_strength(entry.strength, value)
            entry.report = replace(entry.report, strength=value)
        self._sync_merged()

    def _sync_merged(self) -> None:
        for _, state in self._states():
            if state.merged:
                state.sync_merged()

    @staticmethod
    def _set_modes(
        states: list[_State],
        modes: list[tuple[bool, Rounding | None]],
        progress: Progress | None = None,
    ) -> list[_core.MergeQuality]:
        qualities = []
        for state, (merged, rounding) in zip(states, modes, strict=True):
            if rounding != state.rounding:
                state.merged = False
                state.sync_merged()
            state.merged, state.rounding = merged, rounding
            qualities.append(state.sync_merged(progress))
        return qualities


def _public_report(
    report: _core.AdapterReport, name: str, reference: str | None, strength: float
) -> AdapterReport:
    return AdapterReport(
        name,
        reference,
        strength,
        report.applied,
        report.skipped,
        sorted(report.parameters),
        report.algebras,
        sorted(report.ranks),
        sorted(report.scales),
        report.notes + report.warnings,
        report.text(),
    )


# A stack keeps its target alive, so the id stays valid.
_open_stacks: WeakValueDictionary[int, AdapterStack] = WeakValueDictionary()


def adapters(target: Any) -> AdapterStack:
    """The adapter stack of a `torch.nn.Module` or a diffusers pipeline."""
    components_of(target)  # refuses anything else
    return _open_stacks.setdefault(id(target), AdapterStack(target))
