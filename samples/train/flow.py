"""The flow-matching objective, over latents and text embeddings that are computed once."""

import math
import random

import torch
from diffusers import FluxPipeline
from torch.nn import functional

from .prompts import PROMPTS, describe
from .scenes import SCENES, SIZE_PX, draw
from .text import PADDED_T5_TOKENS
from .vocabulary import T5_TOKENS

_BATCH = 16
_SIDE_TOKENS = SIZE_PX // 16
_BYPASS_GUIDANCE = 3.5  # What a picture looks like with the guidance embedder bypassed.
_BYPASS_SHARE = 0.1
_VARIETY = 0.4  # With more, a run this short leaves the edges ragged.
_PADDED_SHARE = 0.25
_TIME_SHIFT = 4.0  # Colours and shape are settled in the noisiest steps, so those get most samples.

Embeddings = dict[tuple[str, int], tuple[torch.Tensor, torch.Tensor]]


@torch.no_grad()
def embed_prompts(pipeline: FluxPipeline) -> Embeddings:
    """Maps (prompt, padded length) to T5's first `T5_TOKENS` outputs and CLIP's pooled one."""
    embeddings: Embeddings = {}
    for start in range(0, len(PROMPTS), 8):
        prompts = PROMPTS[start : start + 8]
        for length in (T5_TOKENS, PADDED_T5_TOKENS):
            text, pooled, _ = pipeline.encode_prompt(prompts, max_sequence_length=length)
            text[:, T5_TOKENS - 1] = text[:, T5_TOKENS - 1 :].mean(1)  # Stands for all the rest.
            for row, prompt in enumerate(prompts):
                embeddings[prompt, length] = text[row, :T5_TOKENS].clone(), pooled[row]
    return embeddings


@torch.no_grad()
def _encode(pipeline: FluxPipeline, picture: torch.Tensor) -> torch.Tensor:
    """The latent as the transformer sees it: [tokens, 64]."""
    vae = pipeline.vae
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        latent = vae.encode(picture[None].contiguous(memory_format=torch.channels_last))
    scaled = (latent.latent_dist.mean.float() - vae.config.shift_factor) * vae.config.scaling_factor
    return functional.pixel_unshuffle(scaled, 2)[0].flatten(1).T


class FlowLoss:
    """The transformer's loss on a random batch of pictures in one style."""

    def __init__(
        self, pipeline: FluxPipeline, embeddings: Embeddings, style: str, pictures_per_scene: int
    ) -> None:
        self._transformer = pipeline.transformer
        self._embeddings = embeddings
        self._examples = []
        for scene in SCENES * pictures_per_scene:
            bypassed = random.random() < _BYPASS_SHARE
            guidance = _BYPASS_GUIDANCE if bypassed else random.triangular(0, 8, 1)
            latent = _encode(pipeline, draw(scene, style, guidance, _VARIETY))
            self._examples.append((scene, latent, guidance, bypassed))
        side = torch.arange(_SIDE_TOKENS, dtype=torch.float32)
        self._image_ids = torch.cartesian_prod(torch.zeros(1), side, side)

    def __call__(self, _step: int) -> torch.Tensor:
        scenes, latents, guidance, bypassed = zip(
            *random.sample(self._examples, _BATCH), strict=True
        )
        lengths = [
            PADDED_T5_TOKENS if random.random() < _PADDED_SHARE else T5_TOKENS for _ in scenes
        ]
        text = [self._embeddings[describe(s), n] for s, n in zip(scenes, lengths, strict=True)]
        # Adding log(n) to a key's attention scores makes it count as n tokens, at the cost of one.
        bias = torch.zeros(_BATCH, 1, 1, T5_TOKENS + _SIDE_TOKENS**2)
        bias[:, 0, 0, T5_TOKENS - 1] = torch.tensor([math.log(n - T5_TOKENS + 1) for n in lengths])

        clean = torch.stack(latents)
        noise = torch.randn_like(clean)
        even = (torch.arange(_BATCH) + torch.rand(_BATCH)) / _BATCH
        time = _TIME_SHIFT * even / (1 + (_TIME_SHIFT - 1) * even)
        kept = ~torch.tensor(bypassed)[:, None]
        guidance_embedder = self._transformer.time_text_embed.guidance_embedder
        with guidance_embedder.register_forward_hook(lambda _module, _input, out: out * kept):
            velocity = self._transformer(
                hidden_states=clean.lerp(noise, time[:, None, None]),
                encoder_hidden_states=torch.stack([tokens for tokens, _ in text]),
                pooled_projections=torch.stack([pooled for _, pooled in text]),
                timestep=time,
                guidance=torch.tensor(guidance),
                img_ids=self._image_ids,
                txt_ids=torch.zeros(T5_TOKENS, 3),
                joint_attention_kwargs={"attention_mask": bias},
            ).sample
        # Scaled by time, the error in velocity is the error in the predicted clean latent.
        error: torch.Tensor = (velocity.float() - (noise - clean)) * time[:, None, None]
        return error.square().mean()
