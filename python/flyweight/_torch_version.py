"""Refuses, on import, a torch that the extension was not built for: loading it could crash."""

from importlib.metadata import distribution
from pathlib import Path

import torch


def check(built_for: str, running: str) -> None:
    if built_for.split(".")[:2] != running.split(".")[:2]:
        raise ImportError(
            f"Flyweight was built for torch {built_for}, but this is torch {running}. Rebuild it "
            "in its source folder: pip install scikit-build-core && "
            "pip install --no-build-isolation --no-deps --force-reinstall ."
        )


_record = Path(str(distribution("flyweight").locate_file("flyweight/built_for_torch.txt")))
check(_record.read_text().strip(), torch.__version__)
