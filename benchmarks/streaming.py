"""P8: FLUX.1-dev's transformer with a live LoRA, streamed from a cold file within a budget."""

import mmap
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

import flyweight as fw
from harness import Case, Result, Row, fastest_type, forget_peak, seconds_of, status_bytes
from random_models import flux_step, flux_transformer, random_lora


def _make_cold(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_bytes_per_second(path: Path) -> float:
    _make_cold(path)
    buffer, descriptor = mmap.mmap(-1, 64 * 2**20), os.open(path, os.O_RDONLY | os.O_DIRECT)
    requests = path.stat().st_size // len(buffer)
    seconds = seconds_of(lambda: [os.readv(descriptor, [buffer]) for _ in range(requests)])
    os.close(descriptor)
    return requests * len(buffer) / seconds


_steps: list[Callable[[], object]] = []  # each contender has a process of its own, and one of these


def _start(folder: Path, depth: dict[str, int], ram: int | None) -> tuple[int, int]:
    """Returns the resident size before loading, and the bytes that each step streams."""
    torch.set_grad_enabled(False)
    dtype = fastest_type()
    with fw.empty():
        model = FluxTransformer2DModel(guidance_embeds=True, **depth)
    before = forget_peak()
    # The resident model maps nothing, or the file could not be made cold.
    fw.load(model, folder / "model.safetensors", dtype=dtype, mmap=ram is not None)
    fw.adapters(model).add(folder / "lora.safetensors", strict=True)
    plan = fw.place(model, devices="cpu", ram=ram)
    _steps[:] = [flux_step(model, 256)]
    return before, sum(block.bytes for block in plan.blocks if block.streams)


def _cold_step_seconds(path: Path) -> float:
    _make_cold(path)
    return seconds_of(_steps[0])


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _within_a_budget(full: bool) -> Iterator[Row]:
    depth = (
        {"num_layers": 19, "num_single_layers": 38}
        if full
        else {"num_layers": 6, "num_single_layers": 12}
    )
    # Not in the system's temporary folder, which may be memory.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as name, _process() as resident:
        folder, model = Path(name), flux_transformer("fp8_e4m3", **depth)
        fw.save(model, path := folder / "model.safetensors")
        save_file(random_lora(model, prefix="transformer_blocks"), folder / "lora.safetensors")
        size = path.stat().st_size
        resident_start, _ = resident.submit(_start, folder, depth, None).result()
        for ram in [2 * 2**30 if full else size // 4]:
            with _process() as streamed:
                before, streamed_bytes = streamed.submit(_start, folder, depth, ram).result()
                times = [
                    [
                        side.submit(_cold_step_seconds, path).result()
                        for side in (streamed, resident)
                    ]
                    for _ in range(6)
                ]
                growth = streamed.submit(status_bytes, "VmHWM").result() - before
            step, resident_step = map(statistics.median, zip(*times[1:], strict=True))
            reading = streamed_bytes / _disk_bytes_per_second(path)
            peer = (
                f"resident (reads {reading:.1f} s)" if resident_step > reading else "reading alone"
            )
            work = f"{size / 1e9:.1f} GB streamed in {ram / 2**30:.2f} GiB"
            held = resident.submit(status_bytes, "VmHWM").result() - resident_start
            bound = Result(peer, max(resident_step, reading), peak_bytes=held)
            yield Row(Result(work, step, peak_bytes=growth), bound, "+10%", is_overhead=True)
            yield Row(Result("Its first step", times[0][0]), bound, is_overhead=True)


CASES = [
    Case("P8", "streaming a third of FLUX", partial(_within_a_budget, False)),
    Case("P8", "streaming all of FLUX", partial(_within_a_budget, True), full_only=True),
]
