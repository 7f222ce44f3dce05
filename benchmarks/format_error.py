"""Each format's output error on pretrained weights, against the same model in f32."""

import copy
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

import flyweight as fw
from harness import relative_error

Model = tuple[Any, Callable[[Any], Tensor]]

FORMATS: dict[str, dict[str, Any]] = {
    "f16": {"format": "f16"},
    "bf16": {"format": "bf16"},
    "int8": {"format": "int8"},
    "int8_convrot": {"format": "int8_convrot"},
    "fp8_e4m3, a scale per row": {"format": "fp8_e4m3", "scale": "row"},
    "fp8_e4m3": {"format": "fp8_e4m3"},
    "fp8_e4m3, no scale": {"format": "fp8_e4m3", "scale": "none"},
    "fp8_e5m2": {"format": "fp8_e5m2"},
}


def text_encoder() -> Model:
    """Encodes four runs of 256 tokens of Python's own documentation."""
    name = "google/flan-t5-base"
    texts = [
        pydoc_data.topics.topics[topic] for topic in ("assignment", "function", "import", "try")
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, truncation=True, max_length=256, return_tensors="pt"
    )
    return transformers.T5EncoderModel.from_pretrained(name), lambda model: model(**tokens)[0]


def denoiser() -> Model:
    """Predicts the noise in eight of its own samples, at timesteps from 50 to 750."""
    name = "google/ddpm-cifar10-32"
    unet, scheduler = (
        diffusers.UNet2DModel.from_pretrained(name),
        diffusers.DDIMScheduler.from_pretrained(name),
    )
    clean = torch.randn(8, 3, 32, 32)
    scheduler.set_timesteps(20)
    for timestep in scheduler.timesteps:
        clean = scheduler.step(unet(clean, timestep).sample, timestep, clean).prev_sample
    timesteps = torch.arange(50, 850, 100)
    noisy = scheduler.add_noise(clean, torch.randn_like(clean), timesteps)
    return unet, lambda model: model(noisy, timesteps).sample


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    models = [text_encoder(), denoiser()]
    expected = [run(model) for model, run in models]
    print("| Format | flan-t5-base encoder | ddpm-cifar10-32 |\n|---|---|---|")
    for label, options in FORMATS.items():
        errors = []
        for (model, run), exact in zip(models, expected, strict=True):
            fw.quantize(quantized := copy.deepcopy(model), **options)
            errors.append(f"{relative_error(run(quantized), exact):.2%}")
        print(f"| {label} | {' | '.join(errors)} |")


if __name__ == "__main__":
    main()
