"""Runs a pretrained diffusion model in FP8 with a live LoRA, beside plain PyTorch.

The model is google/ddpm-cifar10-32 (Ho, Jain and Abbeel; Apache 2.0). On the first run PEFT trains
a LoRA that turns its pictures sepia, on the model's own samples.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
from diffusers import DDIMScheduler, UNet2DModel
from PIL import Image
from torch import Tensor

import flyweight as fw

MODEL = "google/ddpm-cifar10-32"
OUTPUT = Path("out")
PICTURES = 8
STEPS = 20


@torch.no_grad()
def sample(model: Any, seed: int, count: int = PICTURES, steps: int = STEPS) -> Tensor:
    """Pictures [count, 3, 32, 32], from -1 to 1."""
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(steps)
    pictures = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    for timestep in scheduler.timesteps:
        noise = model(pictures.to(model.dtype), timestep).sample.float()
        pictures = scheduler.step(noise, timestep, pictures).prev_sample
    return pictures


def train_sepia_lora(folder: Path) -> None:
    torch.manual_seed(0)
    model = UNet2DModel.from_pretrained(MODEL)
    grey = sample(model, seed=1, count=24, steps=10).mean(1, keepdim=True)
    sepia = ((grey + 1) * torch.tensor([1.2, 0.9, 0.55]).view(3, 1, 1) - 1).clamp(-1, 1)
    layers = ["conv1", "conv2", "to_q", "to_v", "time_emb_proj"]
    trained = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=layers))
    optimizer = torch.optim.AdamW([p for p in trained.parameters() if p.requires_grad], lr=4e-4)
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    for _ in range(80):
        clean = sepia[torch.randint(len(sepia), (4,))]
        noise, timesteps = torch.randn_like(clean), torch.randint(10, 900, (4,))
        predicted = trained(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
    trained.save_pretrained(folder)


def timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def error_of(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def save_sheet(rows: list[Tensor], path: Path) -> None:
    sheet = torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1)
    pixels = ((sheet.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0)
    picture = Image.fromarray(pixels.numpy())
    picture.resize((picture.width * 3, picture.height * 3), Image.Resampling.NEAREST).save(path)


def main() -> None:
    diffusers.logging.set_verbosity_error()
    lora, checkpoint = OUTPUT / "sepia", OUTPUT / "ddpm-fp8.safetensors"
    if not (lora / "adapter_config.json").exists():
        print(f"Training a LoRA for {MODEL} with PEFT, once...", flush=True)
        train_sepia_lora(lora)

    # Quantize once, and save.
    model = UNet2DModel.from_pretrained(MODEL)
    fw.quantize(model, "fp8_e4m3")
    fw.save(model, checkpoint)

    # From then on, the weights are mapped from the file and the LoRA stays live.
    with fw.empty():
        model = UNet2DModel.from_config(model.config).eval()
    print(storage := fw.load(model, checkpoint))
    without_lora = sample(model, seed=0)
    print(fw.adapters(model).add(lora))

    plain = UNet2DModel.from_pretrained(MODEL)
    plain_bytes = sum(parameter.nbytes for parameter in plain.parameters())
    plain = peft.PeftModel.from_pretrained(plain, lora)
    sample(plain, seed=0, steps=1)  # so that neither is timed cold
    expected, plain_seconds = timed(lambda: sample(plain, seed=0))
    pictures, seconds = timed(lambda: sample(model, seed=0))

    with torch.no_grad():
        noisy = torch.randn(pictures.shape, generator=torch.Generator().manual_seed(2)) + expected
        step_error = error_of(model(noisy * 0.7, 260).sample, plain(noisy * 0.7, 260).sample)
    errors = f"{step_error:.1%} in one step, {error_of(pictures, expected):.1%} in the pictures"
    print(f"\n{PICTURES} pictures in {STEPS} steps   weights      time   relative error")
    ours = f"{storage.stored_bytes / 2**20:5.1f} MiB  {seconds:6.2f} s"
    print(f"PyTorch f32 + PEFT     {plain_bytes / 2**20:5.1f} MiB  {plain_seconds:6.2f} s")
    print(f"Flyweight FP8 + LoRA   {ours}   {errors}")
    save_sheet([without_lora, pictures, expected], OUTPUT / "demo.png")
    print(f"\n{OUTPUT / 'demo.png'}: Flyweight without the LoRA, with it, and PyTorch with it.")


if __name__ == "__main__":
    main()
