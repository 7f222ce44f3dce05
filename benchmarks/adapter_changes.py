"""Adding, changing and merging a LoRA at FLUX's size, and running each algebra live."""

import copy
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from diffusers import FluxPipeline
from safetensors.torch import save_file
from torch import Tensor, nn

import flyweight as fw
from harness import (
    NO_SLOWER,
    Case,
    Contender,
    Result,
    Row,
    compare,
    fastest_type,
    of_model,
    race,
    relative_error,
    seconds_of,
    type_name,
)
from random_models import flux_transformer, random_lora


def _full_size_pipeline(quantized: bool) -> Any:
    return FluxPipeline(
        None, None, None, None, None, None, flux_transformer("fp8_e4m3" if quantized else None)
    )


def _adding() -> Iterator[Row]:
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
    yield Row(Result(work, our_seconds), Result("diffusers with PEFT", their_seconds), "10×")
    seconds = race(
        {
            "ours": lambda: stack.set_strength("style", 0.5),
            "theirs": lambda: theirs.set_adapters("style", 0.5),
        }
    )
    changing = Result("Change its strength", seconds["ours"])
    yield Row(changing, Result("diffusers with PEFT", seconds["theirs"]), "1 ms")


def _merge_in_pytorch(
    codes: Tensor, scale: Tensor, down: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    values = (codes.float() * scale).addmm_(up.float(), down.float())
    scale = torch.maximum(scale, values.abs().amax() / 448)
    magnitude = values.abs().div_(scale)
    step = magnitude.log2().floor_().clamp_(min=-6).sub_(3).exp2_()
    rounded = magnitude.div_(step).add_(torch.rand_like(values)).floor_().mul_(step).clamp_(max=448)
    return rounded.copysign_(values).to(torch.float8_e4m3fn), scale


def _merging() -> list[Row]:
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

    (row,) = compare(
        {"Merge rank 32 into FP8, 12288 × 3072": of_model(model, ours)},
        {
            "PyTorch operations": Contender(
                lambda: _merge_in_pytorch(codes, scale, down, up), codes.nbytes
            )
        },
        required="10×",
    )
    exact = codes.float() * scale + up.float() @ down.float()
    their_codes, their_scale = _merge_in_pytorch(codes, scale, down, up)
    our_result = replace(row.ours, error=relative_error(model.get_parameter("0.weight"), exact))
    their_result = replace(row.peer, error=relative_error(their_codes.float() * their_scale, exact))
    return [replace(row, ours=our_result, peer=their_result)]


def _live(name: str, config: Any, tokens: int) -> list[Row]:
    """One layer with an adapter that PEFT made."""
    dtype = fastest_type()
    ours = nn.Sequential(nn.Linear(3072, 3072))
    theirs = peft.get_peft_model(copy.deepcopy(ours), config).eval()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    x = torch.randn(tokens, 3072)
    exact = copy.deepcopy(theirs).double()(x[:16].double())
    fw.quantize(ours, "int8")
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        fw.adapters(ours).add(folder, strict=True)
    x, theirs = x.to(dtype), theirs.to(dtype)
    return compare(
        {f"{tokens} × 3072 × 3072, int8, live {name}": of_model(ours, lambda: ours(x))},
        {f"PEFT {type_name(dtype)}": of_model(theirs, lambda: theirs(x))},
        exact,
        NO_SLOWER,
    )


_CONFIGS = {
    "LoRA": peft.LoraConfig(r=32, target_modules=["0"]),
    "DoRA": peft.LoraConfig(r=32, target_modules=["0"], use_dora=True),
    "LoKr": peft.LoKrConfig(r=32, target_modules=["0"]),
    "LoHa": peft.LoHaConfig(r=32, target_modules=["0"]),
    "IA3": peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
}

CASES = [
    Case("P6", "adding a LoRA", _adding),
    Case("P7", "merging", _merging),
    *(
        Case("A", f"live {name}, {tokens} tokens", partial(_live, name, config, tokens))
        for name, config in _CONFIGS.items()
        for tokens in (77, 1024)
    ),
]
