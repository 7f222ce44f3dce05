"""Timing contenders side by side."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import flyweight as fw

Work = Callable[[], Any]

NO_SLOWER = "0.95×"
"""What is required of any work that plain PyTorch can do."""


@dataclass(frozen=True)
class Result:
    """What was measured of one contender."""

    name: str
    seconds: float
    error: float | None = None
    peak_bytes: int | None = None
    """Its weights, and the most that one call adds to them."""


@dataclass(frozen=True)
class Row:
    """Flyweight's result, which is named after the work, beside the fastest peer's."""

    ours: Result
    peer: Result
    required: str = ""
    is_overhead: bool = False
    """Whether the ratio reads as time added to the peer's, not as a speed-up."""

    def cells(self) -> list[str]:
        both, ratio = (self.ours, self.peer), self.peer.seconds / self.ours.seconds
        errors = ["–" if r.error is None else f"{r.error:.1e}" for r in both]
        peaks = ["–" if r.peak_bytes is None else f"{r.peak_bytes / 2**20:.0f}" for r in both]
        return [
            *(cell for r in both for cell in (r.name, _milliseconds(r.seconds))),
            f"{1 / ratio - 1:+.1%}" if self.is_overhead else f"{ratio:.2f}×",
            self.required,
            *("" if pair == ["–", "–"] else " / ".join(pair) for pair in (errors, peaks)),
        ]


@dataclass(frozen=True)
class Case:
    """Rows that are measured together."""

    target: str
    name: str
    measure: Callable[[], Iterable[Row]]
    full_only: bool = False


@dataclass(frozen=True)
class Contender:
    work: Work
    held_bytes: int = 0


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


HEADINGS = [
    "#",
    "Work",
    "ms",
    "Peer",
    "Peer ms",
    "Ratio",
    "Required",
    "Error / peer's",
    "MiB / peer's",
]
WIDTHS = [3, 48, 7, 26, 7, 7, 8, 17, 12]


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(map(str.ljust, cells, WIDTHS)) + " |"


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Work], rounds: int = 7, least_seconds: float = 0.05
) -> dict[str, float]:
    """Median seconds of each, taking turns. Short work repeats within its turn."""
    for work in contenders.values():
        seconds_of(work)  # the first call compiles, allocates and reads
    repeats = {name: 1 + int(least_seconds / seconds_of(work)) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name] += [seconds_of(work) for _ in range(repeats[name])]
    return {name: statistics.median(values) for name, values in times.items()}


def status_bytes(field: str, process: int | str = "self") -> int:
    """0 for a process that is ending."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def forget_peak() -> int:
    """Returns the resident size."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def of_model(model: nn.Module, work: Work) -> Contender:
    return Contender(work, fw.storage(model).stored_bytes)


def compare(
    ours: Mapping[str, Contender],
    peers: Mapping[str, Contender],
    exact: Tensor | None = None,
    required: str = "",
    rounds: int = 7,
    is_overhead: bool = False,
) -> list[Row]:
    """A row for each of ours. `exact` is the start of the true result."""
    everyone = {**ours, **peers}
    seconds = race({name: contender.work for name, contender in everyone.items()}, rounds)

    def result(name: str) -> Result:
        before = forget_peak()
        output = everyone[name].work()
        peak = everyone[name].held_bytes + status_bytes("VmHWM") - before
        error = None if exact is None else relative_error(output[: len(exact)], exact)
        return Result(name, seconds[name], error, peak)

    best = result(min(peers, key=seconds.__getitem__))
    return [Row(result(name), best, required, is_overhead) for name in ours]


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
