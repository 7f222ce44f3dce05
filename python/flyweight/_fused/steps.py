"""The fused steps, on [batch, tokens, width] with vectors of [batch or 1, width]."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from flyweight import _core
from flyweight._stored_tensor import StoredTensor, decode

Turns = tuple[Tensor, Tensor]


def are_alike(states: Tensor, *others: Any) -> bool:
    """Whether the others are ordinary tensors of the same batch, on the same device."""
    return all(
        type(t) is Tensor and t.device == states.device and len(t) == len(states) for t in others
    )


def values_of(parameter: Tensor, device: torch.device) -> Tensor:
    if isinstance(parameter, StoredTensor):
        return decode(parameter, parameter.dtype, device, borrow=True)
    return parameter.to(device)


def modulated(x: Tensor, norm: Any, scale: Tensor, shift: Tensor) -> Tensor:
    """norm(x) * (1 + scale) + shift, for a LayerNorm without weights."""
    samples = [
        _core.normalize(sample, True, norm.eps, own_scale, 1, own_shift)
        for sample, own_scale, own_shift in zip(x, scale, shift, strict=True)
    ]
    return samples[0][None] if len(samples) == 1 else torch.stack(samples)


def normalized(x: Tensor, norm: Any, centres: bool) -> Tensor:
    """What a LayerNorm or an RMSNorm with weights gives."""
    bias = values_of(norm.bias, x.device) if centres else None
    weight = values_of(norm.weight, x.device)
    return _core.normalize(x.flatten(0, 1), centres, norm.eps, weight, 0, bias).view(x.shape)


def gated_sum(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    output = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for parts in zip(x, gate, update, output, strict=True):
        _core.add_gated(*parts)
    return output


def gelu(x: Tensor, prefix: Tensor | None = None) -> Tensor:
    flat_prefix = None if prefix is None else prefix.flatten(0, 1)
    joined: Tensor = _core.tanh_gelu(x.flatten(0, 1), flat_prefix).unflatten(0, x.shape[:2])
    return joined


def feed_forward(x: Tensor, layers: Any) -> Tensor:
    output: Tensor = layers.net[2](gelu(layers.net[0].proj(x)))
    return output


def turns_of(rotary: Any, states: Tensor, tokens: int, head_width: int) -> Turns | None:
    """From diffusers' cosines and sines, in which each stands twice."""
    if not isinstance(rotary, tuple | list) or len(rotary) != 2:
        return None
    if any(t.numel() != tokens * head_width or t.device != states.device for t in rotary):
        return None
    cosines, sines = (t.reshape(tokens, head_width).float() for t in rotary)
    sines = sines.clone()
    sines[:, ::2].neg_()
    return cosines, sines


def turn_into(output: Tensor, x: Tensor, norm: Any, turns: Turns) -> None:
    """Each head's RMS norm, unless `norm` is None, and then the rotary embedding."""
    weight, epsilon = (None, 0) if norm is None else (values_of(norm.weight, x.device), norm.eps)
    for sample, place in zip(x, output, strict=True):
        _core.normalize_and_turn(sample, weight, epsilon, *turns, place)


def attend(attention: nn.Module, heads: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Through diffusers, which knows the back end that the user chose."""
    dispatch = sys.modules[type(attention).__module__].dispatch_attention_fn
    split = [t.unflatten(2, (heads, -1)) for t in (query, key, value)]
    output: Tensor = dispatch(*split, backend=attention.processor._attention_backend)  # type: ignore[union-attr]
    return output.flatten(2).to(query.dtype)
