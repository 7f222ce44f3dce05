"""The two text encoders, taught to tell the colour, shape and background of a prompt."""

import random
from pathlib import Path

import torch
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from .fitting import fit, save
from .prompts import describe
from .scenes import COLOURS, SCENES, SHAPES, Scene
from .vocabulary import CLIP_TOKENS, T5_TOKENS, make_clip_tokenizer, make_t5_tokenizer

TEXT_WIDTH = 64
# FluxPipeline pads to this length by default, whatever the tokenizer says, and masks nothing.
PADDED_T5_TOKENS = 512

_STEPS = 800


def _facts(scene: Scene, prompt: str) -> torch.Tensor:
    """The features to learn: three indicator vectors, the last empty if the prompt omits it."""
    facts = [name == scene.colour for name in COLOURS] + [name == scene.shape for name in SHAPES]
    facts += [name == scene.background and name in prompt for name in COLOURS]
    return torch.tensor(facts, dtype=torch.float32)


def train(pipeline_folder: Path) -> None:
    clip_tokenizer = make_clip_tokenizer(pipeline_folder / "tokenizer")
    t5_tokenizer = make_t5_tokenizer(pipeline_folder / "tokenizer_2")
    clip = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(clip_tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=128,
            projection_dim=TEXT_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=CLIP_TOKENS,
            hidden_act="quick_gelu",
            bos_token_id=clip_tokenizer.bos_token_id,
            eos_token_id=clip_tokenizer.eos_token_id,
            pad_token_id=clip_tokenizer.pad_token_id,
        )
    )
    t5 = T5EncoderModel(
        T5Config(
            vocab_size=len(t5_tokenizer),
            d_model=TEXT_WIDTH,
            d_kv=32,
            d_ff=128,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            feed_forward_proj="gated-gelu",
        )
    )
    # Every fact gets a fixed direction of its own in the encoders' output.
    fact_count = 2 * len(COLOURS) + len(SHAPES)
    directions = torch.nn.init.orthogonal_(torch.empty(fact_count, TEXT_WIDTH), gain=4)

    def loss_at(step: int) -> torch.Tensor:
        batch, length = (4, PADDED_T5_TOKENS) if step % 4 == 3 else (48, T5_TOKENS)
        scenes = random.choices(SCENES, k=batch)
        prompts = [describe(scene) for scene in scenes]
        target = torch.stack(list(map(_facts, scenes, prompts))) @ directions
        clip_ids = clip_tokenizer(prompts, padding=True, return_tensors="pt").input_ids
        t5_ids = t5_tokenizer(prompts, padding="max_length", max_length=length).input_ids
        # Only the mean of T5's first tokens is held to the target, so that they stay distinct.
        features = clip(clip_ids).pooler_output, t5(torch.tensor(t5_ids))[0][:, :4].mean(1)
        return torch.stack([functional.mse_loss(f, target) for f in features]).sum()

    fit("text", [*clip.parameters(), *t5.parameters()], loss_at, _STEPS, rate=5e-3)
    save(clip, pipeline_folder / "text_encoder")
    save(t5, pipeline_folder / "text_encoder_2")
