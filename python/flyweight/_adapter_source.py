"""The forms in which an adapter can be given."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flyweight import _comfy_patches, _core
from flyweight._paths import ADAPTER_STEMS, PathLike, find_adapter

KeyConverter = Callable[[str], str | None]
Progress = Callable[[int, int], object]


class AdapterSource:
    """A path, a hub reference, a dict of tensors or a ComfyUI patch table."""

    def __init__(
        self, source: PathLike | Mapping[str, Any], search_paths: Iterable[PathLike]
    ) -> None:
        self.reference: str | None = None
        self.path: Path | None = None
        self.version: object = object()
        """Equal for two sources only if they hold the same."""
        self.is_table = False
        self._tensor_sets: list[dict[str, Tensor]] = []
        if isinstance(source, str | os.PathLike):
            self.reference = os.fspath(source)
            self.path = find_adapter(source, search_paths).absolute()
            files = sorted(self.path.glob("*.*")) if self.path.is_dir() else [self.path]
            self.version = tuple(
                (f, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()
            )
        elif not isinstance(source, Mapping):
            raise TypeError(
                f"An adapter is a path, a hub reference or a dict, not {type(source).__name__}."
            )
        elif _comfy_patches.is_patch_table(source):
            self.is_table = True
            self._tensor_sets = _comfy_patches.tensor_sets(source)
        else:
            for key, value in source.items():
                if not isinstance(key, str) or not isinstance(value, Tensor | int | float):
                    raise TypeError(
                        f"An adapter's dict holds tensors, but {key!r} is {type(value).__name__}."
                    )
            self._tensor_sets = [{key: torch.as_tensor(value) for key, value in source.items()}]

    @property
    def default_name(self) -> str:
        if self.reference is None or self.path is None:
            return "patches" if self.is_table else "adapter"
        if self.path.is_dir():
            return self.path.name
        stem = self.path.stem
        return (
            Path(self.reference).name.removesuffix(".safetensors")
            if stem in ADAPTER_STEMS
            else stem
        )

    @property
    def is_empty_table(self) -> bool:
        return self.is_table and not self._tensor_sets

    def read(self, convert_key: KeyConverter | None, progress: Progress | None) -> _core.Adapter:
        if self.path is not None:
            return _core.Adapter.from_file(self.path, convert_key, progress)
        return _core.Adapter.from_tensors(self._tensor_sets, convert_key, progress)
