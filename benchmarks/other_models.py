"""Other architectures from Python, in INT8, beside the same model in plain PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import flyweight as fw
from harness import NO_SLOWER, Case, Row, compare, fastest_type, of_model, type_name
from random_models import clip_l, flux_vae, t5_xxl

Inputs = dict[str, Any]


def _wan(heads: int, ffn: int, frames: int) -> tuple[Any, Inputs]:
    model = diffusers.WanTransformer3DModel(num_attention_heads=heads, ffn_dim=ffn, num_layers=1)
    return model, {
        "hidden_states": torch.randn(1, 16, frames, 40, 50),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }


def _sdxl() -> tuple[Any, Inputs]:
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 3),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    return model, {
        "sample": torch.randn(2, 4, 64, 64),
        "timestep": 500,
        "encoder_hidden_states": torch.randn(2, 77, 2048),
    }


def _tokens(build: Callable[[], Any], batch: int, length: int) -> tuple[Any, Inputs]:
    return build(), {"input_ids": torch.randint(30000, (batch, length))}


def _run(model: Any, inputs: Inputs, dtype: torch.dtype) -> Callable[[], Tensor]:
    cast = {
        name: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.items()
    }
    return lambda: model(**cast)[0]


def _compare(name: str, build: Callable[[], tuple[Any, Inputs]]) -> list[Row]:
    (plain, inputs), dtype = build(), fastest_type()
    exact = _run(plain.eval(), inputs, torch.float32)()
    ours = copy.deepcopy(nn.Module.to(plain, dtype))
    fw.quantize(ours, "int8")
    return compare(
        {name: of_model(ours, _run(ours, inputs, dtype))},
        {f"resident {type_name(dtype)}": of_model(plain, _run(plain, inputs, dtype))},
        exact,
        NO_SLOWER,
        rounds=5,
    )


_MODELS: dict[str, Callable[[], tuple[Any, Inputs]]] = {
    "Wan 1.3B, one block, 5000 tokens": partial(_wan, 12, 8960, 10),
    "Wan 14B, one block, 1500 tokens": partial(_wan, 40, 13824, 3),
    "SDXL's UNet, 3 of 10 deep, 2 × 512 px": _sdxl,
    "T5-XXL, two blocks, 256 tokens": partial(_tokens, partial(t5_xxl, 2), 1, 256),
    "CLIP-L, 77 tokens": partial(_tokens, clip_l, 1, 77),
    "FLUX's VAE decoder, 256 px": lambda: (
        flux_vae().decoder,
        {"sample": torch.randn(1, 16, 32, 32)},
    ),
}

CASES = [Case("M", name, partial(_compare, name, build)) for name, build in _MODELS.items()]
