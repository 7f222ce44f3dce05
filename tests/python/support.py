"""Expected values that owe nothing to Flyweight's arithmetic."""

import copy
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch import nn

import flyweight as fw

VECTORS = Path(__file__).parents[1] / "data" / "adapters"
EIGHT_BIT = ["fp8_e4m3", "fp8_e5m2", "int8"]
FP8_TYPES = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}


def error(actual, expected):
    """Relative L2."""
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def rounded(weight, format):
    """What default quantization makes of an f32 weight, by numpy and ml_dtypes."""
    values = weight.detach().numpy()
    if format == "int8":
        peaks = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
        scales = np.where(peaks == 0, 1, peaks / np.float32(127)).astype(np.float32)
        return torch.from_numpy(np.rint(values / scales) * scales)
    if format in FP8_TYPES:
        largest = np.float32(ml_dtypes.finfo(FP8_TYPES[format]).max)
        scale = np.abs(values).max() / largest or np.float32(1)
        codes = np.clip(values / scale, -largest, largest).astype(FP8_TYPES[format])
        return torch.from_numpy(codes.astype(np.float32) * scale)
    return weight.detach().to({"f16": torch.float16, "bf16": torch.bfloat16}[format]).float()


def round_in_place(model, formats):
    """Gives a plain model the values that quantizing the named parameters would."""
    with torch.no_grad():
        for name, format in formats.items():
            model.get_parameter(name).copy_(rounded(model.get_parameter(name), format))
    return model


def quantized_pair(model, format, **options):
    """The model quantized, and a plain copy with the same values."""
    plain = copy.deepcopy(model)
    return model, round_in_place(plain, fw.quantize(model, format, **options).converted)


def loaded(build, file):
    with fw.empty():
        model = build()
    fw.load(model, file)
    return model


def small_net():
    return nn.Sequential(nn.Linear(96, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 40))


def lora_for(model, names, rank=4, size=0.1, alpha=None):
    """A random LoRA in diffusers' spelling, for layers that store [out, in, ...]."""
    tensors = {}
    for name in names:
        outputs, *inputs = model.get_submodule(name).weight.shape
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, *inputs) * size
        tensors[f"{name}.lora_B.weight"] = (
            torch.randn(outputs, rank, *[1] * (len(inputs) - 1)) * size
        )
        if alpha is not None:
            tensors[f"{name}.alpha"] = torch.tensor(alpha)
    return tensors


def with_lora(model, tensors, strength=1.0):
    """A copy of a plain model with the LoRA added in float64."""
    model = copy.deepcopy(model)
    for key in tensors:
        if key.endswith(".lora_A.weight"):
            name = key.removesuffix(".lora_A.weight")
            down, up = tensors[key].double(), tensors[f"{name}.lora_B.weight"].double()
            scale = float(tensors.get(f"{name}.alpha", len(down))) / len(down)
            layer = model.get_submodule(name)
            delta = (up.flatten(1) @ down.flatten(1)).view(layer.weight.shape)
            layer.weight = nn.Parameter(
                (layer.weight + strength * scale * delta).to(layer.weight.dtype)
            )
    return model


def snapshot(model):
    """Every parameter's effective values."""
    return {name: p.detach().clone() for name, p in model.named_parameters(remove_duplicate=False)}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def resident_bytes(field="VmRSS"):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def peak_growth_bytes(work):
    """How far the process's resident size rises while `work` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    work()
    return resident_bytes("VmHWM") - before
