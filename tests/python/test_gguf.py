"""What is particular to GGUF. test_layouts.py runs its blocks beside the other layouts."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import flyweight as fw
from packed import BLOCKS, Packed, assert_holds, blocks, marker, tree, write, write_gguf
from support import error, loaded, lora_for, with_lora
from tiny_models import run, t5

every_block = pytest.mark.parametrize("format", BLOCKS)


def text(value):
    return struct.pack("<Q", len(value)) + value


def record(name=b"weight", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def container(records=(), pairs=(), version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(records), len(pairs))
    return header + b"".join([*pairs, *records]) + bytes(1024)


def true_shape(*shape):
    sizes = struct.pack(f"<IIQ{len(shape)}i", 9, 5, len(shape), *shape)
    return text(b"comfy.gguf.orig_shape.weight") + sizes


def nested(depth):
    return text(b"deep") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * (depth - 1) + bytes(12)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_weights_that_the_gguf_package_quantized(format, file):
    kind, original = gguf.GGMLQuantizationType[format.upper()], torch.randn(9, 96)
    raw = gguf.quantize(original.numpy(), kind)
    values = torch.from_numpy(gguf.dequantize(raw, kind))
    write(file, {"weight": Packed(format, values, {"weight": torch.from_numpy(raw)})})
    layer = loaded(lambda: nn.Linear(96, 9, bias=False), file)
    assert error(layer.weight, values) < 1e-7
    for tokens in (1, 7, 40):
        x = torch.randn(tokens, 96)
        assert error(layer(x), x.double() @ values.double().T) < 1e-3


@pytest.mark.parametrize("alignment", [None, 1, 4096])
def test_a_mixed_file_with_every_kind_of_metadata(alignment, file):
    tensors = {f"{format}.weight": blocks(format, (3, 256)) for format in BLOCKS}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        tensors[f"plain_{dtype.itemsize}_{str(dtype)[6]}.weight"] = torch.randn(3, 5).to(dtype)
    tensors |= {"x" * 120 + ".bias": torch.randn(3), "vector": blocks("q8_0", (64,))}

    def prepare(writer):
        if alignment:
            writer.add_custom_alignment(alignment)
        for bits in (8, 16, 32, 64):
            getattr(writer, f"add_uint{bits}")(f"u{bits}", 1)
            getattr(writer, f"add_int{bits}")(f"i{bits}", -1)
        writer.add_float32("f32", 0.5)
        writer.add_float64("f64", 0.5)
        writer.add_bool("flag", True)
        writer.add_array("tokenizer.ggml.tokens", ["a", "猫"])
        writer.add_array("nested", [[1, 2], [3]])

    model = loaded(lambda: tree(tensors), write_gguf(file, tensors, prepare))
    assert_holds(model, tensors)
    assert all(getattr(model, format).weight.format == format for format in BLOCKS)


@every_block
@pytest.mark.parametrize("shape", [(8, 64, 2, 2), (16, 16, 3, 3)], ids=["whole", "straddling"])
def test_convolutions(format, shape, file):
    def build():
        return nn.Sequential(nn.Conv2d(shape[1], shape[0], shape[2], bias=False))

    weight, x = blocks(format, shape), torch.randn(2, shape[1], 5, 5)
    model = loaded(build, write(file, {"0.weight": weight}))
    assert (model[0].weight.format, model[0].weight.stored_bytes) == (format, weight.stored_bytes)
    assert error(model(x), functional.conv2d(x.double(), weight.values.double())) < 1e-5
    plain, lora = build(), lora_for(model, ["0"])
    plain.load_state_dict({"0.weight": weight.values})
    fw.adapters(model).add(lora)
    assert error(model(x), with_lora(plain, lora)(x)) < 1e-5
    fw.adapters(model).merge()
    assert error(model(x), with_lora(plain, lora)(x)) < 0.02


@every_block
def test_blocks_that_straddle_rows(format, file):
    weight = blocks(format, (96, 40))
    tensors = {"a.weight": weight}
    model = loaded(lambda: tree(tensors), write(file, tensors))
    assert (model.a.weight.format, model.a.weight.stored_bytes) == (format, weight.stored_bytes)
    fw.save(model, saved := file.with_name("saved"))
    assert_holds(loaded(lambda: tree(tensors), saved), tensors)
    indices = torch.tensor([95, 1, 7])
    assert error(functional.embedding(indices, model.a.weight), weight.values[indices]) < 1e-6
    lora = lora_for(model, ["a"])
    fw.adapters(model).add(lora)
    expected = weight.values.double() + lora["a.lora_B.weight"] @ lora["a.lora_A.weight"]
    for tokens in (1, 7, 40):
        x = torch.randn(tokens, 40)
        assert error(model.a(x), x.double() @ expected.T) < 1e-3
    fw.adapters(model).merge()
    assert error(model.a.weight, expected) < 0.02
    for target, tolerance in (("int8", 0.015), ("int8_convrot", 0.015), ("fp8_e4m3", 0.03)):
        model = loaded(lambda: tree(tensors), file)
        fw.quantize(model, target)
        assert_holds(model, tensors, tolerance)


def test_saved_blocks_are_described_by_a_marker(file):
    weight = blocks("q4_k", (2, 256))
    fw.save(loaded(lambda: tree({"a.weight": weight}), write(file, {"a.weight": weight})), file)
    saved = load_file(file)
    assert json.loads(bytes(saved["a.comfy_quant"].tolist()))["format"] == "q4_k"
    for shape in ([2, 512], [4, 100], [], [-2, -256], [2**62, 2**62], [2, 256] + [1] * 70):
        write(file, saved | {"a.comfy_quant": marker(format="q4_k", block_shape=shape)})
        with pytest.raises(ValueError, match="blocks"):
            fw.load(tree({"a.weight": weight}), file)


def test_t5_under_llama_cpps_names(file):
    plain = t5()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, plain.config.num_layers)
    tensors = {}
    for name, parameter in plain.named_parameters():
        tensor = parameter.detach()
        if parameter.shape[-1] == 64 and parameter.dim() == 2:
            tensor = blocks("q8_0", parameter.shape)
            parameter.data = tensor.values
        tensors[names.get_name(name, try_suffixes=[".weight"])] = tensor
    assert {"token_embd.weight", "enc.blk.0.attn_rel_b.weight"} < tensors.keys()
    model = loaded(t5, write(file, tensors))
    assert_holds(model, plain.state_dict())
    assert model.shared.weight is model.encoder.embed_tokens.weight
    assert error(run(model), run(plain)) < 2e-3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (container(version=1), "version 1"),
        (container(version=3 << 24), "little-endian"),
        (container([record(kind=23)]), "IQ4_XS.*Use a Q8_0"),
        (container([record(kind=999)]), "type 999"),
        (container([record(shape=(33,), kind=8)]), "no whole number of q8_0 blocks"),
        (container([record(shape=(1,) * 17)]), "17 dimensions, and the limit is 16"),
        (container([record(shape=(2**40, 2**40))]), "impossible shape"),
        (container([record(shape=(2**63,))]), "impossible shape"),
        (container([record(shape=(0, 2**50), kind=8)]), "impossible shape"),
        (container([record(), record(offset=128)]), "appears twice"),
        (container([record(), record(b"bias", offset=32)]), "overlaps"),
        (container([record(offset=2**63 - 1)]), "truncated"),
        (container([record(offset=2**64 - 32)]), "damaged"),
        (container([record(b"\xff")]), "not UTF-8"),
        (container([record()], [true_shape(3, 10)]), r"cannot become \[3, 10\]"),
        (container([record()], [true_shape(-4, -8)]), "impossible shape"),
        (container(pairs=[text(b"general.alignment") + struct.pack("<II", 4, 0)]), "alignment"),
        (container(pairs=[text(b"key") + struct.pack("<I", 13)]), "unknown type 13"),
        (container(pairs=[nested(9)]), "more than 8 deep"),
        (container([record(b"other")], [nested(8)]), "is missing 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(content, cause, file):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=cause) as raised:
        fw.load(nn.RMSNorm(32), file)
    assert str(file) in str(raised.value)


def test_a_file_cut_anywhere_is_called_truncated(file):
    tensors = {"a.weight": blocks("q8_0", (16, 32))}
    content, model = write(file, tensors).read_bytes(), tree(tensors)
    for length in [*range(1, 140), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            fw.load(model, file)


@pytest.mark.parametrize("name", ["model.gguf", "MODEL Q8_0.GGUF"])
def test_a_folder_with_one_gguf_file_and_inspecting_it(name, tmp_path, command):
    tensors = {"a.weight": blocks("q5_k", (2, 256)), "a.bias": torch.from_numpy(np.ones(2, "f4"))}
    write(tmp_path / name, tensors)
    assert_holds(loaded(lambda: tree(tensors), tmp_path), tensors)
    assert "q5_k" in command("inspect", tmp_path).stdout
