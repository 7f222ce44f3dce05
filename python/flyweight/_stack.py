"""The adapter stack of a model or pipeline."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from flyweight import _core, _loans
from flyweight._adapter_source import AdapterSource, KeyConverter, Progress
from flyweight._adapter_state import (
    STATE_ATTRIBUTE,
    Entry,
    Rounding,
    State,
    attentions_around,
    detach,
    merged_around,
    refuse_fused,
    settle_entry,
    state_of,
    states_within,
)
from flyweight._paths import PathLike
from flyweight._placement import replan
from flyweight._reports import AdapterReport, AdapterWarning, MergeReport
from flyweight._slots import components_of, slots_of


def _as_strength(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"A strength is a number, not {value!r}.")
    _core.Strength(float(value))  # refuses what f32 cannot hold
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
        models = components_of(self._target)
        version, bound_to = (
            (origin.version, convert_key and object()),
            [id(model) for model in models.values()],
        )
        is_current = any((e.version, e.bound_to) == (version, bound_to) for _, e in earlier)
        if is_current and convert_key is None and not (strict and self[name].skipped):
            self.set_strength(name, strength)
            return self[name]
        if earlier and origin.is_empty_table:
            emptied = replace(
                self[name], applied=[], skipped={}, parameters=[], details="no patches"
            )
            self.remove(name)
            return emptied

        slots = slots_of(self._target)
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
        attentions = attentions_around(models, report.parameters)
        entry = Entry(
            report,
            _core.Strength(strength),
            places,
            origin.path,
            version,
            bound_to,
            attentions,
            order,
        )
        refuse_fused(entry)
        parts = self._split(entry)
        # What was added to one model by itself stays there, unless this reaches that model too.
        earlier = [(m, e) for m, e in earlier if e.prefix or any(m is model for model, _ in parts)]
        with self._replacing(earlier, parts), torch.inference_mode(False):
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
            (model, entry, _as_strength(value))
            for n, value in wanted.items()
            for model, entry in self._require(n)
        ]
        before = [(model, entry, entry.report.strength) for model, entry, _ in changes]
        for _, entry, _ in changes:
            refuse_fused(entry)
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

        By default rounding is stochastic, so that a delta smaller than a step survives on average,
        unless the result is finer than the base.
        """
        _core.merge_all({}, rounding, None)  # refuses an unknown rounding
        for model in components_of(self._target).values():
            state_of(model)
        states = [state for _, state in states_within(self._target)]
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
        states = [state for _, state in states_within(self._target)]
        self._set_modes(states, [(False, None)] * len(states))

    @property
    def merged(self) -> bool:
        return any(state.merged for _, state in states_within(self._target))

    def cache_key(self) -> tuple[Any, ...]:
        """Equal only for stacks that give the same weights from the same base."""
        return tuple(
            (
                type(model).__name__,
                entry.prefix,
                entry.report.reference,
                entry.version,
                entry.report.strength,
                state_of(model).merged,
                state_of(model).rounding,
            )
            for model, entry in sorted(self._entries(), key=lambda item: item[1].order)
        )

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

    def _entries(self, name: str | None = None) -> list[tuple[nn.Module, Entry]]:
        # Strengths change between steps, so a known name is found without a walk.
        models = components_of(self._target).values()
        states = [(model, state_of(model)) for model in models if STATE_ATTRIBUTE in model.__dict__]
        if not any(name in state.entries for _, state in states):
            states = states_within(self._target)
        return [
            (model, entry)
            for model, state in states
            for entry in state.entries.values()
            if name in (None, entry.report.name)
        ]

    def _require(self, name: str) -> list[tuple[nn.Module, Entry]]:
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
        if origin.path is not None or origin.is_table:
            return next(filter(is_free, numbered))
        # Dicts of tensors cannot be told apart, so each unnamed one is a new adapter.
        taken = set(self)
        return next(candidate for candidate in numbered if candidate not in taken)

    def _split(self, entry: Entry) -> list[tuple[nn.Module, Entry]]:
        """An entry for each model that the adapter touches, with names within that model."""
        parts = []
        for component, model in components_of(self._target).items():
            prefix = f"{component}." if component else ""
            places = {
                n.removeprefix(prefix): p for n, p in entry.places.items() if n.startswith(prefix)
            }
            if places:
                inside = set(model.modules()) if entry.attentions else set()
                parts.append(
                    (
                        model,
                        replace(
                            entry,
                            places=places,
                            prefix=prefix,
                            attentions=[a for a in entry.attentions if a in inside],
                        ),
                    )
                )
        return parts

    @contextmanager
    def _replacing(
        self, old: list[tuple[nn.Module, Entry]], new: list[tuple[nn.Module, Entry]]
    ) -> Iterator[None]:
        """Takes `old` off once the body has attached `new`, or takes `new` off if that fails."""
        for _, entry in old:
            refuse_fused(entry)
        try:
            for _, entry in old:
                entry.strength.set(0)  # as good as gone, and easy to undo
            yield
            for model, entry in new:
                settle_entry(model, entry)
                state_of(model).entries[entry.report.name] = entry
            self._follow_changes()
        except BaseException:
            for model, entry in old:
                entry.strength.set(entry.report.strength)
                state_of(model).entries[entry.report.name] = entry
            self._take_off(new)
            raise
        if old:
            self._take_off(old)

    def _take_off(self, entries: list[tuple[nn.Module, Entry]]) -> None:
        for model, entry in entries:
            detach(model, entry)
            if state_of(model).entries.get(entry.report.name) is entry:
                del state_of(model).entries[entry.report.name]
        self._follow_changes()

    def _write_strengths(self, changes: list[tuple[nn.Module, Entry, float]]) -> None:
        for _, entry, value in changes:
            entry.strength.set(value)
            entry.report = replace(entry.report, strength=value)
        if any(state_of(model).merged for model, _, _ in changes) or merged_around(self._target):
            self._follow_changes()

    def _follow_changes(self) -> None:
        within = [state for _, state in states_within(self._target)]
        for state in within + merged_around(self._target):
            if state.merged:
                state.sync_merged()
        replan(self._target)

    def _set_modes(
        self,
        states: list[State],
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
        replan(self._target)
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
