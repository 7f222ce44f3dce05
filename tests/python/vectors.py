"""The adapter conformance cases, and models that hold their base weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from support import VECTORS

# These files also address models other than their base.
PARTLY_APPLIED = {"clip_kohya_te1", "t5_kohya_te3"}


@dataclass(frozen=True)
class Case:
    name: str
    base: Path
    adapter: Path
    strength: float

    def expected(self):
        return load_file(self.base) | load_file(VECTORS / self.name / "expected.safetensors")

    def model(self):
        return model_of(load_file(self.base))


def read_case(folder):
    case = json.loads((folder / "case.json").read_text())
    return Case(folder.name, folder / case["base"], folder / case["adapter"], case["strength"])


CASES = {path.parent.name: read_case(path.parent) for path in sorted(VECTORS.glob("*/case.json"))}


def layer_for(name, weight, has_bias):
    if (
        name.endswith(("wte", "wpe", "shared", "embed_tokens", "_embedding", "attention_bias"))
        and weight.dim() == 2
    ):
        return nn.Embedding(*weight.shape)
    if name.endswith(("c_attn", "c_proj", "c_fc")):
        return Conv1D(weight.shape[1], weight.shape[0])
    if weight.dim() == 1:
        return nn.LayerNorm(len(weight), bias=has_bias)
    if weight.dim() == 2:
        return nn.Linear(weight.shape[1], len(weight), bias=has_bias)
    convolution = getattr(nn, f"Conv{weight.dim() - 2}d")
    return convolution(weight.shape[1], len(weight), weight.shape[2:], bias=has_bias)


def model_of(tensors):
    """Layers of the kinds that the shapes suggest, under the tensors' names. It has no forward."""
    root = nn.Module()

    def module_at(path):
        if not path:
            return root
        parent, _, name = path.rpartition(".")
        if name not in module_at(parent)._modules:
            weight = tensors.get(f"{path}.weight")
            layer = (
                nn.Module()
                if weight is None
                else layer_for(path, weight, f"{path}.bias" in tensors)
            )
            module_at(parent).add_module(name, layer)
        return module_at(parent)._modules[name]

    for key, value in tensors.items():
        path, _, name = key.rpartition(".")
        module_at(path).register_parameter(name, nn.Parameter(value.clone()))
    return root
