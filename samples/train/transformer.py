"""The denoiser, and the pipeline files that tie the parts together."""

from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from transformers import CLIPTextModel, CLIPTokenizer, T5EncoderModel, T5Tokenizer

from .fitting import fit, save
from .flow import FlowLoss, embed_prompts
from .text import TEXT_WIDTH

_STEPS = 6500
_PICTURES_PER_SCENE = 30


def _untrained() -> FluxTransformer2DModel:
    model = FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=3,
        num_attention_heads=2,
        attention_head_dim=64,
        axes_dims_rope=(8, 28, 28),
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=True,
    )
    # As in DiT, every block starts as the identity.
    for name, parameter in model.named_parameters():
        if ".linear." in name:
            torch.nn.init.zeros_(parameter)
    # The velocity is mostly the input's own noise, so start by passing the input through.
    torch.nn.init.orthogonal_(model.x_embedder.weight)
    model.proj_out.weight.data.copy_(0.7 * model.x_embedder.weight.T)
    # Most features of these two inputs oscillate too fast to help a short run.
    torch.nn.init.zeros_(model.time_text_embed.timestep_embedder.linear_1.weight)
    torch.nn.init.zeros_(model.time_text_embed.guidance_embedder.linear_1.weight)
    return model


def train(pipeline_folder: Path) -> None:
    folder, f32 = pipeline_folder, torch.float32
    pipeline = FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=AutoencoderKL.from_pretrained(folder / "vae", dtype=f32),
        text_encoder=CLIPTextModel.from_pretrained(folder / "text_encoder", dtype=f32),
        tokenizer=CLIPTokenizer.from_pretrained(folder / "tokenizer"),
        text_encoder_2=T5EncoderModel.from_pretrained(folder / "text_encoder_2", dtype=f32),
        tokenizer_2=T5Tokenizer.from_pretrained(folder / "tokenizer_2"),
        transformer=_untrained(),
    )
    loss = FlowLoss(pipeline, embed_prompts(pipeline), "plain", _PICTURES_PER_SCENE)
    fit("transformer", pipeline.transformer.parameters(), loss, _STEPS, rate=3e-3)
    save(pipeline.transformer, folder / "transformer")
    pipeline.scheduler.save_pretrained(folder / "scheduler")
    pipeline.save_config(folder)
