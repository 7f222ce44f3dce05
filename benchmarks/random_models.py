"""Models at real sizes with random weights, and inputs for them."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

import flyweight as fw

_TOKENS = {64: (16, 16), 256: (256, 256), 512: (1024, 256), 1024: (4096, 512)}  # image and text
_SAMPLE = Path(__file__).parents[1] / "samples" / "shapes"
_IN_A_BLOCK = re.compile(r"(blocks|\.block)\.\d")


def with_shared_values(build: Callable[[], Any], format: str | None) -> Any:
    """In bf16, or with its blocks' matrices in `format`. Tensors of one shape share their values,
    so that any model fits in memory."""
    with fw.empty():
        model = build()
    shared: dict[tuple[Any, ...], Tensor] = {}
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            is_gain = parameter.dim() == 1 and name == "weight"
            stored = format if isinstance(module, nn.Linear) and _IN_A_BLOCK.search(path) else None
            key = (parameter.shape, is_gain, stored)
            if key not in shared:
                holder, values = nn.Linear(1, 1), torch.randn(parameter.shape)
                spread = min(0.02, parameter[0].numel() ** -0.5)
                holder.weight = nn.Parameter(values.mul_(spread).add_(is_gain).bfloat16())
                if stored:
                    fw.quantize(holder, stored)
                shared[key] = holder.weight
            setattr(module, name, nn.Parameter(shared[key].detach(), False))
    return model.eval()


def flux_transformer(format: str | None, **sizes: int) -> Any:
    return with_shared_values(
        lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True, **sizes), format
    )


def t5_xxl(layers: int = 24) -> Any:
    config = transformers.T5Config(
        d_model=4096, d_ff=10240, num_heads=64, num_layers=layers, feed_forward_proj="gated-gelu"
    )
    return transformers.T5EncoderModel(config)


def clip_l() -> Any:
    config = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2
    )
    return transformers.CLIPTextModel(config)


def flux_vae() -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def flux_parts(format: str | None, t5_layers: int = 24, **sizes: int) -> dict[str, Any]:
    """FLUX.1-dev's four models, by their folders' names."""
    return {
        "transformer": flux_transformer(format, **sizes),
        "text_encoder_2": with_shared_values(lambda: t5_xxl(t5_layers), format),
        "text_encoder": with_shared_values(clip_l, None),
        "vae": with_shared_values(flux_vae, None),
    }


def save_pipeline(parts: dict[str, Any], folder: Path) -> Path:
    """With the sample's tokenizers and scheduler."""
    shutil.copytree(_SAMPLE, folder, ignore=lambda _, names: [n for n in names if n in parts])
    for name, model in parts.items():
        is_encoder = name.startswith("text_encoder")
        (model.config.save_pretrained if is_encoder else model.save_config)(folder / name)
        stem = "model" if is_encoder else "diffusion_pytorch_model"
        fw.save(model, folder / name / f"{stem}.safetensors")
    return folder


def random_lora(model: nn.Module, rank: int = 32, prefix: str = "") -> dict[str, Tensor]:
    """On every linear layer whose name has `prefix`."""
    lora = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and prefix in name:
            down, up = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            lora[f"transformer.{name}.lora_A.weight"] = (down * 0.02).bfloat16()
            lora[f"transformer.{name}.lora_B.weight"] = (up * 0.01).bfloat16()
    return lora


def flux_step(model: Any, pixels: int, device: str = "cpu") -> Callable[[], Tensor]:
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
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    return lambda: model(**inputs)[0]
