"""The autoencoder: FLUX's, with narrow levels."""

import random
from functools import partial
from pathlib import Path

import torch
from diffusers import AutoencoderKL

from .fitting import fit, save
from .scenes import SCENES, SIZE_PX, STYLES, draw

# (crop in pixels, batch, steps, rate). Small crops teach edges cheaply; group norm and attention
# see the whole picture, so the last phase has to be at full size.
_PHASES = ((32, 12, 2400, 4e-3), (SIZE_PX, 2, 2200, 2e-3))
_KL_WEIGHT = 3e-3


def _crops(count: int, side_px: int) -> torch.Tensor:
    crops = []
    margin = min(16, SIZE_PX - side_px)  # The corners hold nothing but background.
    for style in random.choices(STYLES, (2, 1, 1), k=count):
        picture = draw(random.choice(SCENES), style, random.uniform(0, 6))
        top, left = (random.randint(margin, max(0, SIZE_PX - side_px - margin)) for _ in range(2))
        crops.append(picture[:, top : top + side_px, left : left + side_px])
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def _loss(vae: AutoencoderKL, side_px: int, batch: int, _step: int) -> torch.Tensor:
    pictures = _crops(batch, side_px)
    posterior = vae.encode(pictures).latent_dist
    error = vae.decode(posterior.sample()).sample.float() - pictures
    kl = posterior.kl().float().mean() / posterior.mean[0].numel()
    loss: torch.Tensor = error.abs().mean() + 2 * error.square().mean() + _KL_WEIGHT * kl
    return loss


def train(pipeline_folder: Path) -> None:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 64),
        layers_per_block=1,
        latent_channels=16,
        norm_num_groups=4,
        sample_size=SIZE_PX,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).to(memory_format=torch.channels_last)
    for side_px, batch, steps, rate in _PHASES:
        fit(f"vae {side_px} px", vae.parameters(), partial(_loss, vae, side_px, batch), steps, rate)
    with torch.no_grad():
        latents = torch.cat([vae.encode(_crops(4, SIZE_PX)).latent_dist.mean for _ in range(32)])
    vae.register_to_config(
        shift_factor=round(latents.mean().item(), 4),
        scaling_factor=round(1 / latents.std().item(), 4),
    )
    save(vae.to(memory_format=torch.contiguous_format), pipeline_folder / "vae")
