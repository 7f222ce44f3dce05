"""Views of a decoded weight. They are copies, so a write to one would be lost."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_WRITING_METHODS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class Transient(Tensor):
    """A subclass whose copies and pickles are ordinary tensors."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _plain(self).detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


class ReadOnlyView(Transient):
    """An ordinary tensor that refuses writes, as do its own views."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        writes = name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))
        target = (args[0] if args else kwargs.get("tensor")) if writes else kwargs.get("out")
        if isinstance(target, cls) and name != "requires_grad_":
            raise RuntimeError(
                "Part of a Flyweight weight cannot be written in place. Change a clone() and give "
                "it to load_state_dict(), or add the change with fw.adapters(model)."
            )
        if any(issubclass(kind, Tensor) and kind not in (cls, Tensor) for kind in types):
            args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not args or not isinstance(args[0], cls):
                return result
            memory = args[0].untyped_storage()
            return tree_map_only(Tensor, lambda t: read_only(t) if _uses(t, memory) else t, result)


def _uses(tensor: Tensor, memory: torch.UntypedStorage) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() is memory


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def read_only(tensor: Tensor) -> Tensor:
    tensor.__class__ = ReadOnlyView
    return tensor
