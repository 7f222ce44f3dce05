"""Writes small valid files for the fuzzers to start from: make_seeds.py FOLDER"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
Seed = tuple[Tensors, dict[str, Any]]
"""Tensors, and metadata whose values are written as JSON."""

FP8 = torch.float8_e4m3fn
QKV = "double_blocks.0.img_attn.qkv"
SEPARATE = [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]
BLOCK_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def codes(rows: int, columns: int, dtype: torch.dtype = torch.int8) -> torch.Tensor:
    return torch.randint(-100, 100, (rows, columns)).to(dtype)


def marker(**fields: Any) -> torch.Tensor:
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def layer(name: str, **parts: torch.Tensor) -> Tensors:
    return {f"{name}.{leaf}": tensor.clone() for leaf, tensor in parts.items()}


def checkpoints() -> Iterator[Seed]:
    one = torch.ones(())
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2):
        yield layer("a", weight=codes(3, 5, dtype), bias=one, empty=torch.ones(0, 2)), {}
    legacy = layer("a", weight=codes(4, 4, FP8), scale_weight=one, scale_input=one)
    yield legacy | {"scaled_fp8": torch.zeros(2)}, {}
    for group in (4, 64, 256, 1024):
        fields = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group}
        rotated = layer("model.diffusion_model.a", weight=codes(2, group), weight_scale=one)
        yield rotated | layer("model.diffusion_model.a", comfy_quant=marker(**fields)), {}
        yield rotated, {"_quantization_metadata": {"layers": {"a": fields}}}
    yield (
        layer("a", cr8_qdata=codes(2, 16), cr8_scales=torch.ones(2).view(torch.uint8)),
        {
            "aitk_quantization": {
                "modules": {"a": {"qtype": "convrot8", "attrs": {"cr8_rot_size": 4}}}
            }
        },
    )
    blocks = marker(format="q4_0", block_shape=[4, 16])
    yield layer("a", weight=codes(2, 18, torch.uint8), comfy_quant=blocks), {}
    tiles = marker(format="int8_blockwise", params={"group_size": 16})
    yield layer("a", weight=codes(17, 20), weight_scale=torch.ones(2, 2), comfy_quant=tiles), {}
    for fused, part in (((), ()), ((96, 1), (32,)), ((6, 2), (2, 2)), ((96, 2, 1), (32, 2, 1))):
        yield (
            layer(QKV, weight=codes(96, 32), weight_scale=torch.ones(fused), bias=torch.ones(96)),
            {},
        )
        parts = [
            layer(n, weight=codes(32, 32, FP8), weight_scale_inv=torch.ones(part)) for n in SEPARATE
        ]
        yield parts[0] | parts[1] | parts[2], {}
    for names in (
        ["single_blocks.0.linear1", "final_layer.adaLN_modulation.1"],
        ["blocks.0.self_attn.q", "head.modulation"],
        ["model.diffusion_model.input_blocks.1.1.proj_in", "vae.encoder.mid.block_1.conv1"],
        ["transformer.resblocks.0.attn.in_proj", "text_projection"],
        ["encoder.block.0.layer.0.SelfAttention.q", "shared"],
    ):
        yield {f"{name}.weight": torch.ones(12, 4) for name in names}, {}


def adapters() -> Iterator[Seed]:
    lora = {"lora_down.weight": (2, 4), "lora_up.weight": (4, 2), "alpha": ()}
    loha = {f"hada_w{n}_{side}": (2, 4) for n in "12" for side in "ab"}
    shapes: list[tuple[str, dict[str, Any]]] = [
        ("linear", lora | {"dora_scale": (4, 1), "diff_b": (4,), "patch_strength": ()}),
        ("lora_unet_img_in", lora | {"reshape_weight": (2,), "patch_rows": (2,)}),
        (f"diffusion_model.{QKV}", lora | {"lora_up.weight": (12, 2)}),
        (f"transformer.{SEPARATE[1]}", {"lora_A.weight": (2, 4), "lora_B.weight": (4, 2)}),
        ("lora_te1_conv", lora | {"lora_mid.weight": (2, 2, 3, 3)}),
        ("base_model.model.table", {"lora_embedding_A": (2, 4), "lora_embedding_B": (4, 2)}),
        ("lycoris_linear", loha | {"hada_w1_a": (4, 2), "hada_w2_a": (4, 2)}),
        ("conv", loha | {"hada_t1": (2, 2, 3, 3), "hada_t2": (2, 2, 3, 3)}),
        (
            "linear",
            {"lokr_w1": (2, 2), "lokr_w2_a": (2, 1), "lokr_w2_b": (1, 2), "magnitude": (4,)},
        ),
        (
            "conv",
            {f"lokr_w{n}_{s}": (2, 2) for n in "12" for s in "ab"} | {"lokr_t2": (2, 2, 3, 3)},
        ),
        ("linear", {"oft_blocks": (2, 2, 2), "rescale": (4,), "alpha": ()}),
        ("linear", {"oft_blocks": (2, 2, 2, 2)}),
        (
            "linear",
            {"a1.weight": (2, 4), "a2.weight": (4, 2), "b1.weight": (2, 4), "b2.weight": (4, 2)},
        ),
        ("linear", {"weight": (4,), "on_input": ()}),
        ("linear", {"ia3_l": (4, 1)}),
        ("linear", {"diff": (4, 4), "set_bias": (4,)}),
        ("linear", {"set_weight": (4, 4)}),
    ]
    config = {"r": 2, "lora_alpha": 4, "alpha_pattern": {"to_.": 1}, "rank_pattern": {"linear": 2}}
    metadata = {"lora_adapter_metadata": config, "ss_network_args": {"split_qkv": "True"}}
    for name, parts in shapes:
        tensors = layer(name, **{leaf: torch.rand(shape) + 1 for leaf, shape in parts.items()})
        yield tensors, {}
        yield {key: tensor.half() for key, tensor in tensors.items()}, metadata


def write_gguf(path: Path, kind: str) -> None:
    block_type = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[block_type]
    blocks = codes(3, size, torch.uint8).numpy()
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_custom_alignment(16)
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    writer.add_array("nested", [[1.5], [2.5]])
    writer.add_array(f"comfy.gguf.orig_shape.{QKV}.weight", [3 * values // 4, 4])
    for name in ["enc.blk.0.attn_q", *(SEPARATE if values == 32 else []), QKV]:
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=block_type)
    writer.add_tensor("patch_embedding.weight", np.ones((2, 1, 1, 2, 2), np.float16))
    writer.add_tensor("position_ids", np.arange(2))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(root: Path) -> None:
    torch.manual_seed(0)
    for reader in ("safetensors", "adapter", "gguf"):
        (root / reader).mkdir(parents=True, exist_ok=True)
    for reader, seeds in (("safetensors", checkpoints()), ("adapter", adapters())):
        for number, (tensors, metadata) in enumerate(seeds):
            texts = {key: json.dumps(value) for key, value in metadata.items()}
            save_file(tensors, root / reader / f"seed-{number}", texts or None)
    for kind in BLOCK_TYPES:
        write_gguf(root / "gguf" / f"seed-{kind}", kind)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
