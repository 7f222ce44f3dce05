"""diffusers' two FLUX blocks, from the fused steps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flyweight._fused import steps

_IMAGE_PARTS = ("to_q", "to_k", "to_v", "norm_q", "norm_k")
_TEXT_PARTS = ("add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k")


def _turns(
    block: Any, image: Tensor, text: Any, temb: Any, rotary: Any, *unusual: Any
) -> steps.Turns | None:
    """None unless the call suits the fused steps."""
    if any(unusual) or not steps.are_alike(image, text, temb) or text.dtype != image.dtype:
        return None
    if temb.dim() != 2 or getattr(block.attn.to_q, "out_features", 0) != image.shape[2]:
        return None
    return steps.turns_of(rotary, image, image.shape[1] + text.shape[1], block.attn.head_dim)


def _in_range(x: Tensor) -> Tensor:
    return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x


def _tail(x: Tensor, attended: Tensor, vectors: Any, norm: nn.Module, ff: nn.Module) -> Tensor:
    _, _, attention_gate, shift, scale, gate = vectors
    x = steps.gated_sum(x, attention_gate, attended)
    return steps.gated_sum(x, gate, steps.feed_forward(steps.modulated(x, norm, scale, shift), ff))


def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    temb: Any = None,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    image, text, attn = hidden_states, encoder_hidden_states, block.attn
    turns = _turns(block, image, text, temb, image_rotary_emb, joint_attention_kwargs, args, kwargs)
    if turns is None:
        return None
    activated = F.silu(temb)
    of_image = block.norm1.linear(activated).chunk(6, dim=1)
    of_text = block.norm1_context.linear(activated).chunk(6, dim=1)

    first, rest = slice(text.shape[1]), slice(text.shape[1], None)
    query, key = image.new_empty(2, len(image), len(turns[0]), image.shape[2])
    values: list[Tensor] = []
    for x, tokens, vectors, norm, names in (
        (image, rest, of_image, block.norm1.norm, _IMAGE_PARTS),
        (text, first, of_text, block.norm1_context.norm, _TEXT_PARTS),
    ):
        to_q, to_k, to_v, norm_q, norm_k = (getattr(attn, name) for name in names)
        h = steps.modulated(x, norm, scale=vectors[1], shift=vectors[0])
        own_turns = turns[0][tokens], turns[1][tokens]
        steps.turn_into(query[:, tokens], to_q(h), norm_q, own_turns)
        steps.turn_into(key[:, tokens], to_k(h), norm_k, own_turns)
        values.insert(0, to_v(h))
    attended = steps.attend(attn, attn.heads, query, key, torch.cat(values, 1))
    del query, key, values, h

    image = _tail(image, attn.to_out[0](attended[:, rest]), of_image, block.norm2, block.ff)
    text_update = attn.to_add_out(attended[:, first])
    return _in_range(
        _tail(text, text_update, of_text, block.norm2_context, block.ff_context)
    ), image


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    temb: Any = None,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    image, text, attn = hidden_states, encoder_hidden_states, block.attn
    turns = _turns(block, image, text, temb, image_rotary_emb, joint_attention_kwargs, args, kwargs)
    if turns is None:
        return None
    x = torch.cat([text, image], 1)
    shift, scale, gate = block.norm.linear(F.silu(temb)).chunk(3, dim=1)
    h = steps.modulated(x, block.norm.norm, scale, shift)
    query, key = x.new_empty(2, *x.shape)
    steps.turn_into(query, attn.to_q(h), attn.norm_q, turns)
    steps.turn_into(key, attn.to_k(h), attn.norm_k, turns)
    attended = steps.attend(attn, attn.heads, query, key, attn.to_v(h))
    del query, key
    x = _in_range(steps.gated_sum(x, gate, block.proj_out(steps.gelu(block.proj_mlp(h), attended))))
    return x[:, : text.shape[1]], x[:, text.shape[1] :]


def example(block_class: type) -> tuple[nn.Module, tuple[Any, ...]]:
    image, text, temb = (torch.randn(shape).float() for shape in ((2, 5, 16), (2, 3, 16), (2, 16)))
    angles = torch.randn(8, 4).float().repeat_interleave(2, dim=1)
    return block_class(16, 2, 8), (image, text, temb, (angles.cos(), angles.sin()))
