"""Quantized weights as other tools write them, with the values that those tools read back."""

import json
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np
import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import save_file
from torch import nn

FP8 = torch.float8_e4m3fn

# Where each type of block has its f16 factors, and how large they are for values near 0.05.
BLOCKS = {
    "q8_0": {0: 1e-3},
    "q4_0": {0: 1e-2},
    "q4_1": {0: 1e-2, 2: 5e-2},
    "q5_0": {0: 5e-3},
    "q5_1": {0: 5e-3, 2: 5e-2},
    "q2_k": {80: 4e-3, 82: 4e-3},
    "q3_k": {108: 1e-3},
    "q4_k": {0: 2e-4, 2: 1e-3},
    "q5_k": {0: 1e-4, 2: 1e-3},
    "q6_k": {208: 5e-5},
}


@dataclass
class Packed:
    format: str
    values: torch.Tensor
    parts: dict[str, torch.Tensor]
    """The layer's tensors in a file, by the last part of their names."""

    @property
    def stored_bytes(self):
        return sum(part.nbytes for leaf, part in self.parts.items() if leaf != "comfy_quant")


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def blocks(format, shape):
    """Random bytes, since the gguf package cannot make the K types, and these reach every code."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // length
    raw = torch.randint(0, 256, (count, size), dtype=torch.uint8)
    for offset, factor in BLOCKS[format].items():
        raw[:, offset : offset + 2] = (torch.randn(count, 1) * factor).half().view(torch.uint8)
    values = torch.from_numpy(gguf.dequantize(raw.numpy(), kind)).view(shape)
    rows = shape[:-1] if shape[-1] % length == 0 else (count,)
    return Packed(format, values, {"weight": raw.view(*rows, -1)})


def noise(shape):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    return torch.randn(shape) * (torch.rand(shape[0], 1) + 0.2) * (torch.rand(shape[1]) + 0.2) / 10


def scaled_fp8(format, dtype, shape):
    weight = noise(shape)
    scale = weight.abs().max() / torch.finfo(dtype).max
    codes = kitchen.quantize_per_tensor_fp8(weight, scale, dtype)
    name = str(dtype).removeprefix("torch.")
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": marker(format=name)}
    return Packed(format, kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32), parts)


def int8(quantize, shape):
    codes, scale = quantize(noise(shape))
    parts = {
        "weight": codes,
        "weight_scale": scale,
        "comfy_quant": marker(format="int8_tensorwise"),
    }
    return Packed("int8", kitchen.dequantize_int8_simple(codes, scale), parts)


def convrot(group, shape):
    codes, scale = kitchen.quantize_int8_convrot_weight(noise(shape), group)
    mark = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=group)
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": mark}
    return Packed(
        "int8_convrot", kitchen.dequantize_int8_convrot_weight(codes, scale, group), parts
    )


def convrot8(shape, group=None):
    """ai-toolkit's."""
    rotated = convrot(group or next(g for g in (256, 64, 16, 4) if shape[1] % g == 0), shape)
    scales = rotated.parts["weight_scale"].flatten().view(torch.uint8)
    parts = {"cr8_qdata": rotated.parts["weight"], "cr8_scales": scales}
    return Packed(rotated.format, rotated.values, parts)


def tiles(format, height, width, shape, leaf="weight_scale_inv"):
    rows, columns = shape
    codes = torch.randint(-128, 128, shape).to(FP8 if format == "fp8_e4m3" else torch.int8)
    scales = (torch.rand(-(-rows // height), -(-columns // width)) + 0.1) / 1000
    spread = scales[torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
    parts = {"weight": codes, leaf: scales[..., None] if height == 1 else scales}
    return Packed(format, codes.float() * spread, parts)


KINDS = {
    **{format: partial(blocks, format) for format in BLOCKS},
    "fp8_e4m3": partial(scaled_fp8, "fp8_e4m3", FP8),
    "fp8_e5m2": partial(scaled_fp8, "fp8_e5m2", torch.float8_e5m2),
    "int8_rows": partial(int8, kitchen.quantize_int8_rowwise),
    "int8_tensor": partial(int8, kitchen.quantize_int8_tensorwise),
    **{f"convrot_{group}": partial(convrot, group) for group in (4, 16, 64, 256, 1024)},
    "toolkit": convrot8,
    "fp8_tiles": partial(tiles, "fp8_e4m3", 16, 16),
    "int8_tiles": partial(tiles, "int8", 128, 128, leaf="weight_scale"),
    "row_groups": partial(tiles, "fp8_e4m3", 1, 64, leaf="scale_weight"),
}


def write_gguf(path, tensors, prepare=lambda writer: None):
    writer = gguf.GGUFWriter(path, "flux")
    prepare(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, Packed):
            raw, shape = tensor.parts["weight"].numpy(), list(tensor.values.shape)
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[tensor.format.upper()])
            if list(raw.shape[:-1]) != shape[:-1]:
                writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
        elif tensor.dtype == torch.bfloat16:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write(path, tensors, metadata=None):
    """Writes plain tensors and packed ones: as GGUF if any has blocks, else as safetensors."""
    if any(isinstance(t, Packed) and t.format in BLOCKS for t in tensors.values()):
        return write_gguf(path, tensors)
    flat = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Packed):
            flat |= {name.removesuffix("weight") + leaf: p for leaf, p in tensor.parts.items()}
        else:
            flat[name] = tensor
    save_file({name: t.contiguous().clone() for name, t in flat.items()}, path, metadata)
    return path


def values_of(tensors):
    return {name: t.values if isinstance(t, Packed) else t for name, t in tensors.items()}


def read_as_comfyui(tensors):
    """The values of a file's tensors, by comfy-kitchen. Stock ComfyUI knows no other markers."""
    values = {n: t.float() for n, t in tensors.items() if not n.endswith(("_scale", "comfy_quant"))}
    for name, mark in tensors.items():
        if not name.endswith("comfy_quant"):
            continue
        weight, fields = name.replace("comfy_quant", "weight"), json.loads(bytes(mark.tolist()))
        codes, scale = tensors[weight], tensors[f"{weight}_scale"]
        if fields.get("convrot"):
            group = fields["convrot_groupsize"]
            values[weight] = kitchen.dequantize_int8_convrot_weight(codes, scale, group)
        elif fields["format"] == "int8_tensorwise":
            values[weight] = kitchen.dequantize_int8_simple(codes, scale)
        else:
            assert (f"torch.{fields['format']}", scale.shape) == (str(codes.dtype), ())
            values[weight] = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    return values


def tree(tensors):
    """A model of bare modules with these names and shapes. Each matrix is a linear layer's."""
    root = nn.Module()
    for name, tensor in sorted(values_of(tensors).items(), key=lambda item: -item[1].dim()):
        *path, leaf = name.split(".")
        module = root
        for depth, part in enumerate(path, 1):
            if not hasattr(module, part):
                linear = depth == len(path) and leaf == "weight" and tensor.dim() == 2
                module.add_module(part, nn.Linear(1, 1, bias=False) if linear else nn.Module())
            module = getattr(module, part)
        setattr(module, leaf, nn.Parameter(torch.zeros(tensor.shape)))
    return root


def assert_holds(model, tensors, tolerance=1e-6):
    """The model has these values, but for the order in which a rotation's terms are added."""
    actual = model if isinstance(model, dict) else model.state_dict()
    expected = values_of(tensors)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        assert (actual[name] - values).norm() <= tolerance * values.float().norm(), name
