"""P6 and P7: adding, changing and merging a LoRA at FLUX's size."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxPipeline
from safetensors.torch import save_file
from torch import Tensor, nn

import flyweight as fw
from flux_slice import random_full_width_model, random_lora
from harness import Row, race, relative_error, seconds_of


def _full_size_pipeline(quantized: bool) -> Any:
    return FluxPipeline(None, None, None, None, None, None, random_full_width_model(quantized))


def adding(full: bool) -> Iterator[Row]:
    ours, theirs = _full_size_pipeline(True), _full_size_pipeline(False)
    stack = fw.adapters(ours)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "style.safetensors"
        save_file(random_lora(theirs.transformer, prefix="transformer_blocks"), path)
        work = f"Add a {path.stat().st_size / 1e6:.0f} MB LoRA to FLUX.1-dev"
        times = []
        for _ in range(5):
            stack.clear()
            theirs.unload_lora_weights()
            times.append(
                (
                    seconds_of(lambda: stack.add(path, strict=True)),
                    seconds_of(lambda: theirs.load_lora_weights(str(path), "style")),
                )
            )
    our_seconds, their_seconds = map(statistics.median, zip(*times, strict=True))
    yield Row("P6", work, our_seconds, "diffusers with PEFT", their_seconds, "10×")
    seconds = race(
        {
            "ours": lambda: stack.set_strength("style", 0.5),
            "theirs": lambda: theirs.set_adapters("style", 0.5),
        }
    )
    yield Row(
        "P6",
        "Change its strength",
        seconds["ours"],
        "diffusers with PEFT",
        seconds["theirs"],
        "1 ms",
    )


def _merge_in_pytorch(
    codes: Tensor, scale: Tensor, down: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    values = (codes.float() * scale).addmm_(up.float(), down.float())
    scale = torch.maximum(scale, values.abs().amax() / 448)
    magnitude = values.abs().div_(scale)
    step = magnitude.log2().floor_().clamp_(min=-6).sub_(3).exp2_()
    rounded = magnitude.div_(step).add_(torch.rand_like(values)).floor_().mul_(step).clamp_(max=448)
    return rounded.copysign_(values).to(torch.float8_e4m3fn), scale


def merging(full: bool) -> Iterator[Row]:
    model = nn.Sequential(nn.Linear(3072, 12288, bias=False))
    weight = nn.init.normal_(model.get_parameter("0.weight"), std=0.02).detach()
    scale = weight.abs().amax() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    fw.quantize(model, "fp8_e4m3")
    lora, stack = random_lora(model), fw.adapters(model)
    down, up = lora.values()
    stack.add(lora)

    def ours() -> None:
        stack.unmerge()
        stack.merge("stochastic")

    seconds = race({"ours": ours, "theirs": lambda: _merge_in_pytorch(codes, scale, down, up)})
    exact = codes.float() * scale + up.float() @ down.float()
    their_codes, their_scale = _merge_in_pytorch(codes, scale, down, up)
    yield Row(
        "P7",
        "Merge rank 32 into FP8, 12288 × 3072",
        seconds["ours"],
        "PyTorch operations",
        seconds["theirs"],
        "10×",
        error=relative_error(model.get_parameter("0.weight"), exact),
        peer_error=relative_error(their_codes.float() * their_scale, exact),
    )
