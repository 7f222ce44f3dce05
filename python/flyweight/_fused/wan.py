"""diffusers' Wan block, from the fused steps."""

from typing import Any

import torch
from torch import Tensor, nn

from flyweight._fused import steps


def _self_attention(attn: Any, h: Tensor, turns: steps.Turns) -> Tensor:
    def turned(layer: nn.Module, norm: nn.Module) -> Tensor:
        x = steps.normalized(layer(h), norm, centres=False)  # over all heads together
        steps.turn_into(x, x, None, turns)
        return x

    query, key = turned(attn.to_q, attn.norm_q), turned(attn.to_k, attn.norm_k)
    output: Tensor = attn.to_out[0](steps.attend(attn, attn.heads, query, key, attn.to_v(h)))
    return output


def block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    temb: Any = None,
    rotary_emb: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    x = hidden_states
    # Wan 2.2's TI2V has a time for each token.
    if args or kwargs or not steps.are_alike(x, temb) or temb.dim() != 3:
        return None
    turns = steps.turns_of(rotary_emb, x, x.shape[1], x.shape[2] // block.attn1.heads)
    if turns is None or getattr(block.attn1.to_q, "out_features", 0) != x.shape[2]:
        return None
    vectors = steps.values_of(block.scale_shift_table, x.device) + temb.float()
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = vectors.unbind(1)

    h = steps.modulated(x, block.norm1, scale, shift)
    x = steps.gated_sum(x, gate, _self_attention(block.attn1, h, turns))
    h = steps.normalized(x, block.norm2, centres=True)
    x = x + block.attn2(h, encoder_hidden_states, None, None)
    h = steps.modulated(x, block.norm3, mlp_scale, mlp_shift)
    return steps.gated_sum(x, mlp_gate, steps.feed_forward(h, block.ffn))


def example(block_class: type) -> tuple[nn.Module, tuple[Any, ...]]:
    x, text, temb = (torch.randn(shape).float() for shape in ((2, 5, 16), (2, 3, 16), (2, 6, 16)))
    angles = torch.randn(1, 5, 1, 4).float().repeat_interleave(2, dim=3)
    return block_class(16, 24, 2, cross_attn_norm=True), (
        x,
        text,
        temb,
        (angles.cos(), angles.sin()),
    )
