"""P9, and the other commands that work on files."""

import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

import flyweight as fw
from harness import NO_SLOWER, Case, Row
from processes import EXECUTABLE, Command, python, race_programs, scratch_folder
from random_models import flux_transformer, random_lora


def _on_files() -> Iterator[Row]:
    model = flux_transformer(None, num_layers=3, num_single_layers=6)
    with scratch_folder() as name:
        base, lora, output = (Path(name) / f"{n}.safetensors" for n in ("base", "lora", "output"))
        fw.save(model, base)
        save_file(random_lora(model, prefix="transformer_blocks"), lora)
        size = f"{base.stat().st_size / 1e9:.1f} GB"

        convert = [EXECUTABLE, "convert", base, "-o", output, "--to"]
        *ours, copy = race_programs(
            {
                **{
                    f"convert {size} of bf16 to {f}": [*convert, f]
                    for f in ("fp8_e4m3", "int8_convrot")
                },
                "cp": ["cp", "--reflink=never", base, output],
            },
            3,
            output,
        )
        yield from (Row(result, copy, "0.67×") for result in ours)
        merging = {
            f"merge a LoRA into {size} of bf16": [
                EXECUTABLE,
                "merge",
                base,
                "--lora",
                lora,
                "-o",
                output,
            ],
            "safetensors and PyTorch": python("merge", base, lora, output),
        }
        ours_merged, theirs_merged = race_programs(merging, 3, output)
        yield Row(ours_merged, theirs_merged, NO_SLOWER)
        inspecting = {
            "inspect it, start-up included": [EXECUTABLE, "inspect", base],
            "the safetensors package": python("list_tensors", base),
        }
        inspected, listed = race_programs(inspecting, 5)
        yield Row(inspected, listed)


def _start_up() -> Iterator[Row]:
    commands: dict[str, Command] = {
        "Start the executable": [EXECUTABLE, "--version"],
        "Start the installed command": [Path(sys.executable).with_name("flyweight"), "--version"],
        "import flyweight": [sys.executable, "-c", "import flyweight"],
        "import torch": [sys.executable, "-c", "import torch"],
    }
    *ours, peer = race_programs(commands, 7)
    yield from (Row(result, peer, NO_SLOWER) for result in ours)


CASES = [Case("P9", "convert, merge and inspect", _on_files), Case("S", "start-up", _start_up)]
