"""Timing contenders side by side."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    target: str
    work: str
    seconds: float
    peer: str
    peer_seconds: float
    required: str
    is_overhead: bool = False
    """Whether the ratio reads as time added to the peer's, not as a speed-up."""
    error: float | None = None
    peer_error: float | None = None

    def cells(self) -> list[str]:
        ratio = self.peer_seconds / self.seconds
        errors = "" if self.error is None else f"{self.error:.1e} / {self.peer_error:.1e}"
        return [
            self.target,
            self.work,
            _milliseconds(self.seconds),
            self.peer,
            _milliseconds(self.peer_seconds),
            f"{1 / ratio - 1:+.1%}" if self.is_overhead else f"{ratio:.2f}×",
            self.required,
            errors,
        ]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


HEADINGS = ["#", "Work", "ms", "Peer", "Peer ms", "Ratio", "Required", "Error / peer's"]
WIDTHS = [2, 42, 7, 22, 7, 6, 8, 17]


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(map(str.ljust, cells, WIDTHS)) + " |"


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Work], rounds: int = 7, least_seconds: float = 0.05
) -> dict[str, float]:
    """Median seconds of each, taking turns. Short work repeats within its turn."""
    repeats = {name: 1 + int(least_seconds / seconds_of(work)) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name] += [seconds_of(work) for _ in range(repeats[name])]
    return {name: statistics.median(values) for name, values in times.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@functools.cache
def fastest_type() -> torch.dtype:
    """f32 or bf16, whichever PyTorch multiplies faster on this processor."""
    matrices = {
        dtype: torch.randn(1024, 1024).to(dtype) for dtype in (torch.float32, torch.bfloat16)
    }
    times = race(
        {str(d): functools.partial(torch.nn.functional.linear, m, m) for d, m in matrices.items()}
    )
    return min(matrices, key=lambda dtype: times[str(dtype)])


def type_name(dtype: torch.dtype) -> str:
    return {torch.float32: "f32", torch.bfloat16: "bf16"}[dtype]
