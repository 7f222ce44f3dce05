"""P10: from the start of a program to a picture on disk, with the model's files in cache."""

import functools
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ggml_peer
from gguf_file import write_gguf
from harness import Case, Result, Row, fastest_type, type_name
from processes import EXECUTABLE, Command, python, race_programs, scratch_folder
from random_models import flux_parts, save_pipeline

_STEPS = 4


def _bfl_shapes(double: int, single: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """stable-diffusion.cpp's names for the transformer."""
    width = 3072
    layers = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time", 256), ("guidance", 256), ("vector", 768)):
        layers |= {f"{name}_in.in_layer": (width, inputs), f"{name}_in.out_layer": (width, width)}
    streams = [f"double_blocks.{i}.{side}" for i in range(double) for side in ("img", "txt")]
    singles = [f"single_blocks.{i}" for i in range(single)]
    for owners, sizes in (
        (streams, {"_mod.lin": (6, 1), "_attn.qkv": (3, 1), "_attn.proj": (1, 1)}),
        (streams, {"_mlp.0": (4, 1), "_mlp.2": (1, 4)}),
        (singles, {".modulation.lin": (3, 1), ".linear1": (7, 1), ".linear2": (1, 5)}),
    ):
        layers |= {o + n: (a * width, b * width) for o in owners for n, (a, b) in sizes.items()}
    for name, shape in layers.items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[:1]))
    for owner in [f"{stream}_attn" for stream in streams] + singles:
        yield from ((f"{owner}.norm.{side}_norm.scale", (128,)) for side in ("query", "key"))


def _write_random(path: Path, shapes: Any) -> None:
    """Matrices in Q8_0, convolutions in f16, and the rest in f32."""

    @functools.cache
    def values(shape: tuple[int, ...], is_gain: bool, quantized: bool) -> Tensor:
        tensor = torch.randn(shape).mul_(0.015).add_(is_gain)
        if quantized:
            return ggml_peer.quantized(tensor, "Q8_0")
        return tensor.half() if len(shape) == 4 else tensor

    tensors = []
    for name, shape in shapes:
        quantized = (
            len(shape) == 2 and bool(re.search(r"blocks?\.\d|shared", name)) and shape[0] > 64
        )
        tensor = values(tuple(shape), len(shape) == 1 and "bias" not in name, quantized)
        tensors.append((name, tensor, "Q8_0" if quantized else None))
    write_gguf(path, tensors)


def _save_for_sd_cpp(parts: dict[str, Any], folder: Path) -> Path:
    def shapes(part: str, prefix: str = "") -> Iterator[tuple[str, torch.Size]]:
        for name, parameter in parts[part].named_parameters():
            if "embed_tokens" not in name:
                yield prefix + name.removeprefix(prefix), parameter.shape

    folder.mkdir()
    config = parts["transformer"].config
    _write_random(
        folder / "diffusion_model.gguf", _bfl_shapes(config.num_layers, config.num_single_layers)
    )
    _write_random(folder / "t5xxl.gguf", shapes("text_encoder_2"))
    _write_random(folder / "clip_l.gguf", shapes("text_encoder", "text_model."))
    _write_random(folder / "vae.gguf", shapes("vae"))
    return folder


def _generate(folder: Path, output: Path, pixels: int, *options: object) -> Command:
    size = ["--width", pixels, "--height", pixels, "--steps", _STEPS, "--t5-length", 256]
    model = ["--model", folder, "--device", "cpu", "--dtype", type_name(fastest_type())]
    return [EXECUTABLE, "generate", "--prompt", "a fox", "-o", output, *model, *size, *options]


def _against_peers(pixels: int, double: int, single: int) -> Iterator[Row]:
    """The three sets of files do not fit in the cache together, so each has its turn alone."""
    depth = {"num_layers": double, "num_single_layers": single}
    with scratch_folder() as name:
        folder, output = Path(name) / "model", Path(name) / "picture.png"

        def timed(name: str, command: Command, rounds: int) -> Result:
            (result,) = race_programs({name: command}, rounds)
            shutil.rmtree(folder)
            return result

        save_pipeline(flux_parts("fp8_e4m3", **depth), folder)
        ours = timed(
            f"generate, {double} + {single} blocks, {pixels} px",
            _generate(folder, output, pixels),
            3,
        )
        parts = flux_parts(None, **depth)
        job = (save_pipeline(parts, folder), output, pixels, _STEPS)
        command = python("diffusers_with_casting", *job, type_name(fastest_type()))
        yield Row(ours, timed("diffusers with casting", command, 1), "2×")
        _save_for_sd_cpp(parts, folder)
        command = python("stable_diffusion_cpp", *job, torch.get_num_threads())
        yield Row(ours, timed("stable-diffusion.cpp Q8_0", command, 1), "1.5×")


def _whole_model() -> Iterator[Row]:
    with scratch_folder() as name:
        folder = save_pipeline(flux_parts("fp8_e4m3"), Path(name) / "model")
        size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
        command = _generate(folder, Path(name) / "picture.png", 256)
        tight, free = race_programs({"": [*command, "--ram", "2GiB"], "no budget": command}, 3)
        work = f"generate, all {size / 1e9:.1f} GB, 256 px, --ram 2GiB"
        yield Row(replace(tight, name=work), free, is_overhead=True)


CASES = [
    Case("P10", "generate, 256 px", partial(_against_peers, 256, 3, 6)),
    Case("P10", "generate, 512 px", partial(_against_peers, 512, 6, 12), full_only=True),
    Case("P10", "generate at full size", _whole_model, full_only=True),
]
