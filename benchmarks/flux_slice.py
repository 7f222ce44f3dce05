"""P1, P2 and P5: diffusers' FLUX at full width, with one double and two single blocks."""

import copy
import functools
from functools import partial
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor, nn

import flyweight as fw
from harness import Case, Contender, Row, compare, fastest_type, of_model, type_name
from random_models import flux_step, random_lora


@functools.cache
def _original() -> Any:
    return FluxTransformer2DModel(num_layers=1, num_single_layers=2, guidance_embeds=True).eval()


def _resident() -> Any:
    return nn.Module.to(copy.deepcopy(_original()), fastest_type())


def _quantized(format: str, **options: Any) -> Any:
    model = _resident()
    fw.quantize(model, format, **options)
    return model


def _against(casting: bool, pixels: int, required: str) -> list[Row]:
    peer = _resident()
    if casting:
        peer.enable_layerwise_casting(torch.float8_e4m3fn, fastest_type())
    models = {format: _quantized(format) for format in ("fp8_e4m3", "int8")}
    if not casting:
        models["int8, fast"] = _quantized("int8", matmul="fast")
    peer_name = f"{'casting to' if casting else 'resident'} {type_name(fastest_type())}"
    return compare(
        {
            f"FLUX slice, {pixels} px, {n}": of_model(m, flux_step(m, pixels))
            for n, m in models.items()
        },
        {peer_name: of_model(peer, flux_step(peer, pixels))},
        flux_step(_original(), pixels)(),
        required,
        rounds=3 if pixels == 1024 else 5,
    )


def _live_loras() -> list[Row]:
    model = _quantized("fp8_e4m3")
    stack, step = fw.adapters(model), flux_step(model, 512)
    for name in "abcd":
        stack.add(random_lora(model), name=name, strict=True)

    def with_first(count: int) -> Contender:
        def work() -> Tensor:
            stack.set_strength({name: float(i < count) for i, name in enumerate(stack)})
            return step()

        return of_model(model, work)

    return [
        row
        for count, required in ((1, "+3%"), (4, "+10%"))
        for row in compare(
            {f"FLUX slice, 512 px, {count} live rank-32 LoRA": with_first(count)},
            {"no LoRA": with_first(0)},
            required=required,
            rounds=15,
            is_overhead=True,
        )
    ]


CASES = [
    Case("P1", "FLUX slice, 256 px", partial(_against, True, 256, "2.8×")),
    Case("P1", "FLUX slice, 512 px", partial(_against, True, 512, "2×")),
    Case("P1", "FLUX slice, 1024 px", partial(_against, True, 1024, "1.5×"), full_only=True),
    Case("P2", "FLUX slice, resident", partial(_against, False, 512, "1.5×")),
    Case("P5", "live LoRAs", _live_loras),
]
