"""Runs the elementwise work of diffusers' quantized FLUX and Wan blocks in fused kernels.

A block's linear layers are still called as modules, so their hooks and PEFT's wrappers act as ever.
Whenever anything else about the block or the call is unusual, its own forward runs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from flyweight import _core, _operators
from flyweight._fused import flux, wan
from flyweight._slots import components_of
from flyweight._stored_tensor import StoredTensor, stored_weight

_MARK = "_flyweight_fused"
_LEAST_VALUES = 2**15  # in one sample; below this, the checks cost more than the kernels save
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _Kind:
    forward: Callable[..., Any]
    """Takes the block and its arguments, and gives None if they do not suit it."""
    example: Callable[[type], tuple[nn.Module, tuple[Any, ...]]]
    """A tiny block of this class, and arguments for it."""


_KINDS = {
    "FluxTransformerBlock": _Kind(flux.double_block, flux.example),
    "FluxSingleTransformerBlock": _Kind(flux.single_block, flux.example),
    "WanTransformerBlock": _Kind(wan.block, wan.example),
}

_SETTINGS = ("approximate", "elementwise_affine", "fused_projections", "p")
_CALLED_PARTS = {"WanTransformerBlock": ("attn2",)}  # as modules, so they may be anything


def _is_own(function: Any) -> bool:
    """Whether a method is still the one that diffusers or torch came with."""
    return bool(function.__module__.startswith(("diffusers.", "torch.")))


def _build_of(module: nn.Module) -> list[Any] | None:
    """What it is made of, besides linear layers and sizes. None if a part has been hooked."""
    parts: list[Any] = []
    for name, part in module._modules.items():
        if part is None or name in _CALLED_PARTS.get(type(module).__name__, ()):
            continue
        state = vars(part)
        if "in_features" in state:
            parts.append(name)
            continue
        processor = state.get("processor")
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            return None
        if (inner := _build_of(part)) is None or getattr(processor, "_parallel_config", None):
            return None
        code = type(part).forward, None if processor is None else type(processor).__call__
        if not all(_is_own(function) for function in code if function):
            return None
        parts.append((name, type(part), code, inner, *map(state.get, _SETTINGS)))
    return parts


@functools.cache
def _tried_build(block_class: Any) -> list[Any] | None:
    """The build of an ordinary block, if this version of diffusers computes with it what the fused
    forward does."""
    kind = _KINDS[block_class.__name__]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            block, arguments = kind.example(block_class)
            for parameter in block.float().parameters():
                parameter.normal_(std=0.3)
            torch.testing.assert_close(
                kind.forward(block, *arguments), block(*arguments), rtol=1e-3, atol=1e-3
            )
        except (AssertionError, AttributeError, TypeError, ValueError, RuntimeError):
            return None
    return _build_of(block)


def _suits(block: Any, states: Any) -> bool:
    return (
        _operators.is_plain_inference(states)
        and states.dim() == 3
        and states.shape[1] * states.shape[2] >= _LEAST_VALUES
        and states.dtype in _TYPES
        and (states.is_cpu or _core.cuda_capability(states.device) != 0)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and (build := _build_of(block)) is not None
        and build == _tried_build(block.__class__)
    )


@functools.cache
def _wrap_forward(block_class: Any) -> None:
    """In the class, because a forward kept by a block would stay with that block when it is copied.
    Blocks without the mark see no difference."""
    own_forward, kind = block_class.forward, _KINDS[block_class.__name__]

    @functools.wraps(own_forward)
    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            not torch.compiler.is_compiling()
            and type(block) is block_class
            and _MARK in vars(block)
        ):
            states = args[0] if args else kwargs.get("hidden_states")
            output = kind.forward(block, *args, **kwargs) if _suits(block, states) else None
            if output is not None:
                return output
        return own_forward(block, *args, **kwargs)

    block_class.forward = forward


def fuse_blocks(target: Any) -> None:
    """Marks the blocks that have quantized weights. Others keep giving PyTorch's own bits."""
    for model in components_of(target).values():
        for block in model.modules():
            kind: Any = type(block)
            if kind.__name__ not in _KINDS or not kind.__module__.startswith("diffusers."):
                continue
            vars(block).pop(_MARK, None)
            weights = (p for p in block.parameters() if isinstance(p, StoredTensor))
            # Someone else's forward may do anything, and only one call of it could be tried.
            if any(stored_weight(w).quantized for w in weights) and _is_own(kind.forward):
                _wrap_forward(kind)
                vars(block)[_MARK] = True
