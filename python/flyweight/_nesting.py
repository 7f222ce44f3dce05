"""Finding the models around or inside a module, whose budgets and adapters a change to it affects.

A module does not know its parent, so models that have either are listed here.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from flyweight._slots import components_of

_ATTRIBUTE = "_flyweight_listing"
_listed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Listing:
    """Kept by a listed model, so that its copies and pickles are listed too."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else weakref.ref(model)
        if model is not None:
            _listed[id(model)] = model

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listing, (self._model and self._model(),)


def enlist(model: nn.Module) -> None:
    if id(model) not in _listed:
        model.__dict__[_ATTRIBUTE] = _Listing(model)


def nested_with(target: Any, wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The wanted, listed models that contain one of the target's models or are a part of one."""
    own = {id(model): model for model in components_of(target).values()}
    listed = (reference() for reference in _listed.valuerefs())
    others = [m for m in listed if m is not None and id(m) not in own and wanted(m)]
    parts = {id(part) for model in own.values() for part in model.modules()} if others else set()
    return [m for m in others if id(m) in parts or any(id(part) in own for part in m.modules())]
