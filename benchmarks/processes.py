"""Timing whole programs, from their start to their end."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import Result, status_bytes

EXECUTABLE = (
    Path(os.environ.get("FLYWEIGHT_BUILD", Path(__file__).parents[1] / "build/dev"))
    / "bin/flyweight"
)
Command = Sequence[object]


def python(script: str, *arguments: object) -> Command:
    return [sys.executable, Path(__file__).with_name("peer_programs.py"), script, *arguments]


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Not in the system's temporary folder, which may be memory."""
    return tempfile.TemporaryDirectory(dir=Path.cwd())


def run(command: Command) -> tuple[float, int, str]:
    """Its seconds, its peak resident size and what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
            while process.poll() is None:
                # The system's own figure for a child starts at the size of this process.
                peak = status_bytes("VmHWM", process.pid) or peak
                time.sleep(min(0.02, (time.perf_counter() - start) / 100))
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode != 0:
        raise RuntimeError(f"{command} failed with status {process.returncode}:\n{output[-2000:]}")
    return seconds, peak, output


def race_programs(
    commands: Mapping[str, Command], rounds: int, output: Path | None = None
) -> list[Result]:
    """Medians, taking turns. `output` is a file that they write, and is removed between turns."""
    runs: dict[str, list[tuple[float, int, str]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            if output:
                output.unlink(missing_ok=True)
            os.sync()
            runs[name].append(run(command))
    return [
        Result(name, statistics.median(r[0] for r in own), peak_bytes=max(r[1] for r in own))
        for name, own in runs.items()
    ]
