"""P1, P2 and P5: diffusers' FLUX at full width, with one double and two single blocks."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor, nn

import flyweight as fw
from harness import Row, fastest_type, race, relative_error, type_name

_TOKENS = {256: (256, 256), 512: (1024, 256), 1024: (4096, 512)}  # image and text, by pixels
_FORMATS = ("fp8_e4m3", "int8")


@functools.cache
def _original() -> Any:
    return FluxTransformer2DModel(num_layers=1, num_single_layers=2, guidance_embeds=True).eval()


def _resident() -> Any:
    return nn.Module.to(copy.deepcopy(_original()), fastest_type())


def _quantized(format: str) -> Any:
    model = _resident()
    fw.quantize(model, format)
    return model


def step_of(model: Any, pixels: int) -> Callable[[], Tensor]:
    image, text = _TOKENS[pixels]
    generator = torch.Generator().manual_seed(0)
    dtype = model.dtype
    inputs = {
        "hidden_states": torch.randn(1, image, 64, generator=generator).to(dtype),
        "encoder_hidden_states": torch.randn(1, text, 4096, generator=generator).to(dtype),
        "pooled_projections": torch.randn(1, 768, generator=generator).to(dtype),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(pixels / 16)] * 2),
        "txt_ids": torch.zeros(text, 3),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
    }
    return lambda: model(**inputs)[0]


def _compare(target: str, peer_name: str, peer: Any, required: dict[int, str]) -> Iterator[Row]:
    models = {format: _quantized(format) for format in _FORMATS} | {peer_name: peer}
    for pixels in required:
        steps = {name: step_of(model, pixels) for name, model in models.items()}
        exact = step_of(_original(), pixels)()
        errors = {name: relative_error(step(), exact) for name, step in steps.items()}
        seconds = race(steps, rounds=3 if pixels == 1024 else 5)
        for format in _FORMATS:
            yield Row(
                target,
                f"FLUX slice, {pixels} px, {format}",
                seconds[format],
                peer_name,
                seconds[peer_name],
                required[pixels],
                error=errors[format],
                peer_error=errors[peer_name],
            )


def against_casting(full: bool) -> Iterator[Row]:
    peer = _resident()
    peer.enable_layerwise_casting(torch.float8_e4m3fn, fastest_type())
    required = {256: "2.8×", 512: "2×"} | ({1024: "1.5×"} if full else {})
    yield from _compare("P1", f"casting to {type_name(fastest_type())}", peer, required)


def against_resident(full: bool) -> Iterator[Row]:
    yield from _compare("P2", f"resident {type_name(fastest_type())}", _resident(), {512: "1.5×"})


def random_full_width_model(quantized: bool, **depth: int) -> Any:
    """FLUX.1-dev, in which tensors of one shape share their random values so that it fits."""
    with fw.empty():
        model = FluxTransformer2DModel(guidance_embeds=True, **depth)
    shared: dict[torch.Size, Tensor] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.shape not in shared:
                holder = nn.Linear(1, 1)
                holder.weight = nn.Parameter(torch.randn(parameter.shape).mul_(0.02).bfloat16())
                if quantized:
                    fw.quantize(holder, "fp8_e4m3")
                shared[parameter.shape] = holder.weight
            setattr(module, name, nn.Parameter(shared[parameter.shape].detach(), False))
    return model


def random_lora(model: nn.Module, rank: int = 32, prefix: str = "") -> dict[str, Tensor]:
    """On every linear layer whose name has `prefix`."""
    lora = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and prefix in name:
            lora[f"transformer.{name}.lora_A.weight"] = (
                torch.randn(rank, layer.in_features) * 0.02
            ).bfloat16()
            lora[f"transformer.{name}.lora_B.weight"] = (
                torch.randn(layer.out_features, rank) * 0.01
            ).bfloat16()
    return lora


def live_loras(full: bool) -> Iterator[Row]:
    model = _quantized("fp8_e4m3")
    stack, step = fw.adapters(model), step_of(model, 512)
    for name in "abcd":
        stack.add(random_lora(model), name=name, strict=True)

    def with_first(count: int) -> Tensor:
        stack.set_strength({name: float(i < count) for i, name in enumerate(stack)})
        return step()

    seconds = race(
        {str(count): functools.partial(with_first, count) for count in (0, 1, 4)}, rounds=15
    )
    for count, required in (("1", "+3%"), ("4", "+10%")):
        yield Row(
            "P5",
            f"FLUX slice, 512 px, {count} live rank-32 LoRA",
            seconds[count],
            "no LoRA",
            seconds["0"],
            required,
            is_overhead=True,
        )
