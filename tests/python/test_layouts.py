"""Every quantized layout, through everything that a model does with a weight."""

import copy
import json
import pickle
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import flyweight as fw
from packed import (
    BLOCKS,
    FP8,
    KINDS,
    assert_holds,
    convrot,
    convrot8,
    marker,
    read_as_comfyui,
    tiles,
    tree,
    write,
)
from support import error, loaded, lora_for

SHAPE = (150, 1024)

every_kind = pytest.mark.parametrize("kind", KINDS)


def load_tree(tensors, file, metadata=None, **options):
    model = tree(tensors)
    fw.load(model, write(file, tensors, metadata), **options)
    return model


def check_products(layer, weight, bias=0):
    for tokens in (1, 7, 40):
        for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 8e-3)):
            x = torch.randn(tokens, weight.shape[1]).to(dtype)
            output = layer(x)
            assert output.dtype == dtype
            assert error(output, x.double() @ weight.double().T + bias) < tolerance


def delta_of(lora):
    return lora["a.lora_B.weight"].double() @ lora["a.lora_A.weight"].double()


@pytest.fixture
def tensors(kind):
    return {"a.weight": KINDS[kind](SHAPE), "a.bias": torch.randn(SHAPE[0])}


@pytest.fixture
def weight(tensors):
    return tensors["a.weight"]


@pytest.fixture
def model(tensors, file):
    return load_tree(tensors, file)


@every_kind
class TestEachKind:
    @pytest.mark.parametrize("mmap", [True, False])
    def test_stays_as_stored_and_decodes_as_its_writer_does(self, mmap, tensors, weight, file):
        model = load_tree(tensors, file, mmap=mmap)
        assert model.a.weight.format == weight.format
        assert model.a.weight.stored_bytes == weight.stored_bytes
        assert error(model.a.weight.dequantize(), weight.values) < 1e-6
        assert_holds(model, tensors)
        for dtype, tolerance in ((torch.float64, 1e-6), (torch.half, 5e-4), (torch.bfloat16, 4e-3)):
            assert error(model.a.weight.to(dtype).dequantize(), weight.values) < tolerance

    def test_becomes_an_ordinary_parameter_on_request(self, tensors, file):
        model = load_tree(tensors, file, cast_on_use=False)
        assert type(model.a.weight) is nn.Parameter
        assert_holds(model, tensors)

    def test_linear(self, model, tensors, weight):
        check_products(model.a, weight.values, tensors["a.bias"])
        x = torch.randn(3, SHAPE[1], requires_grad=True)
        model.a(x).sum().backward()
        assert error(x.grad, weight.values.double().sum(0).expand(3, -1)) < 1e-5

    def test_a_live_lora(self, model, tensors, weight):
        lora = lora_for(model, ["a"])
        fw.adapters(model).add(lora, 0.7)
        expected = weight.values + 0.7 * delta_of(lora)
        check_products(model.a, expected, tensors["a.bias"])
        assert error(model.a.weight, expected) < 1e-6

    @pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
    def test_merging_and_undoing_it(self, rounding, model, tensors, weight, file):
        lora = lora_for(model, ["a"], size=0.15)
        stack = fw.adapters(model)
        stack.add(lora)
        stack.merge(rounding)
        merged, delta = model.a.weight.dequantize(), delta_of(lora)
        assert model.a.weight.format == ("int8" if weight.format in BLOCKS else weight.format)
        tolerance = {"fp8_e4m3": 0.045, "fp8_e5m2": 0.09}.get(weight.format, 0.03)
        assert error(merged, weight.values + delta) < tolerance
        assert ((merged - weight.values) * delta).sum() / delta.square().sum() == pytest.approx(
            1, abs=0.02
        )
        check_products(model.a, merged, tensors["a.bias"])
        fw.save(model, saved := file.with_name("merged"))
        assert_holds(loaded(lambda: tree(tensors), saved), tensors | {"a.weight": merged})
        stack.unmerge()
        stack.clear()
        assert model.a.weight.format == weight.format
        assert_holds(model, tensors)

    def test_embedding(self, weight, file):
        table = loaded(lambda: nn.Embedding(*SHAPE), write(file, {"weight": weight}))
        indices = torch.tensor([[149, 0, 17], [17, 128, 127]])
        assert table.weight.format == weight.format
        assert error(table(indices), weight.values[indices]) < 1e-6
        assert table(indices[:0]).shape == (0, 3, SHAPE[1])

    def test_streaming_gives_the_same_bits(self, kind, file):
        tensors = {f"{i}.weight": KINDS[kind]((24, 1024)) for i in range(12)}

        class Fan(nn.ModuleList):
            def forward(self, x):
                return torch.cat([layer(x) for layer in self], dim=1)

        model = Fan(nn.Linear(1024, 24, bias=False) for _ in tensors)
        fw.load(model, write(file, tensors))
        x = torch.randn(20, 1024)
        resident = model(x)
        with pytest.raises(ValueError, match="too small") as refusal:
            fw.place(model, devices="cpu", ram=0)
        least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
        assert any(block.streams for block in fw.place(model, devices="cpu", ram=least).blocks)
        assert all(torch.equal(model(x), resident) for _ in range(2))
        assert error(resident, x @ torch.cat([t.values for t in tensors.values()]).T) < 1e-3
        assert_holds(model, tensors)

    def test_saving_and_copying_keep_the_storage(self, model, tensors, weight, file):
        fw.save(model, saved := file.with_name("saved"))
        codes = next(iter(weight.parts.values()))
        assert torch.equal(load_file(saved)["a.weight"].view(torch.uint8), codes.view(torch.uint8))
        x = torch.randn(20, SHAPE[1])
        reloaded = loaded(lambda: tree(tensors), saved)
        for other in (reloaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert other.a.weight.format == weight.format
            assert other.a.weight.stored_bytes == weight.stored_bytes
            assert torch.equal(other.a.weight, model.a.weight)
            assert torch.equal(other.a(x), model.a(x))

    def test_overwriting(self, model, tensors, weight):
        fresh = tensors | {"a.weight": torch.randn(SHAPE)}
        model.load_state_dict(fresh)
        assert model.a.weight.format == ("int8" if weight.format in BLOCKS else weight.format)
        assert_holds(model, fresh, 0.06 if weight.format.startswith("fp8") else 0.015)

    @pytest.mark.parametrize("format", ["int8_convrot", "fp8_e4m3"])
    def test_quantizing_again(self, format, model, tensors):
        fw.quantize(model, format)
        assert_holds(model, tensors, 0.03 if format == "fp8_e4m3" else 0.015)
        check_products(model.a, model.a.weight.dequantize(), tensors["a.bias"])


@pytest.mark.parametrize("kind", [k for k in KINDS if k != "convrot_1024"])
def test_a_matrix_fills_a_one_by_one_convolution(kind, file):
    weight, x = KINDS[kind]((20, 256)), torch.randn(1, 256, 3, 3)
    layer = loaded(lambda: nn.Conv2d(256, 20, 1, bias=False), write(file, {"weight": weight}))
    expected = functional.conv2d(x.double(), weight.values.double()[..., None, None])
    assert error(layer(x), expected) < 1e-5


class TestConvrot:
    @pytest.mark.parametrize("group", [4, 16, 64, 256, 1024])
    @pytest.mark.parametrize(
        ("prefix", "named"),
        [
            ("", "a"),
            ("", "model.diffusion_model.a"),
            ("model.diffusion_model.", "a"),
            ("model.diffusion_model.", "model.diffusion_model.a"),
            ("model.diffusion_model.", None),
        ],
    )
    def test_the_marker_may_be_a_tensor_or_in_the_header(self, group, prefix, named, file):
        weight = convrot(group, (5, 3 * group))
        fields = json.loads(bytes(weight.parts["comfy_quant"].tolist()))
        metadata = None
        if named:
            weight.parts["comfy_quant"] = marker(format="int8_tensorwise")  # the header wins
            metadata = {"_quantization_metadata": json.dumps({"layers": {named: fields}})}
        write(file, {f"{prefix}a.weight": weight}, metadata)
        model = loaded(lambda: tree({"a.weight": weight}), file)
        assert_holds(model, {"a.weight": weight})
        check_products(model.a, weight.values)

    def test_the_group_is_256_by_default_and_may_lie_among_params(self, file):
        tensors = {"a.weight": convrot(256, (8, 1024)), "b.weight": convrot(16, (8, 1024))}
        settings = {"convrot": True}, {"params": {"convrot": True, "convrot_groupsize": 16}}
        for weight, fields in zip(tensors.values(), settings, strict=True):
            weight.parts["comfy_quant"] = marker(format="int8_tensorwise", **fields)
        assert_holds(load_tree(tensors, file), tensors)

    def test_ai_toolkit_may_state_its_group(self, file):
        tensors = {"a.weight": convrot8((8, 256), group=16)}
        modules = {"a": {"qtype": "convrot8", "attrs": {"cr8_rot_size": 16}}}
        metadata = {"aitk_quantization": json.dumps({"modules": modules})}
        assert_holds(load_tree(tensors, file, metadata), tensors)

    @pytest.mark.parametrize("group", [0, 2, 8, 256, -4, 4.5, "4", 2**62])
    def test_an_impossible_group(self, group, file):
        weight = convrot(4, (8, 64))
        weight.parts["comfy_quant"] = marker(
            format="int8_tensorwise", convrot=True, convrot_groupsize=group
        )
        with pytest.raises(ValueError, match="power of four that divides the row"):
            load_tree({"a.weight": weight}, file)

    @pytest.mark.parametrize(("columns", "group"), [(1024, 256), (320, 64), (48, 16), (20, 4)])
    def test_comfy_kitchen_reads_what_we_write(self, columns, group, file):
        layer = nn.Linear(columns, 64, bias=False)
        original = layer.weight.detach().clone()
        fw.quantize(layer, "int8_convrot")
        fw.save(layer, file)
        saved = load_file(file)
        assert json.loads(bytes(saved["comfy_quant"].tolist()))["convrot_groupsize"] == group
        assert_holds(layer, read_as_comfyui(saved))
        assert error(layer.weight, original) < 0.009

    def test_rows_that_cannot_be_rotated_are_plain_int8_in_the_file(self, file):
        model = nn.Sequential(nn.Linear(30, 8))
        fw.quantize(model, "int8_convrot")
        fw.save(model, file)
        assert b"convrot" not in file.read_bytes()
        assert_holds(model, read_as_comfyui(load_file(file)))

    def test_it_spreads_outlying_columns(self):
        values = torch.randn(64, 512)
        values[:, 5] *= 50
        errors = {}
        for format in ("int8", "int8_convrot"):
            layer = nn.Linear(512, 64)
            layer.weight = nn.Parameter(values.clone())
            fw.quantize(layer, format)
            errors[format] = error(layer.weight, values)
        assert errors["int8_convrot"] < errors["int8"] / 4


class TestTiles:
    @pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
    @pytest.mark.parametrize(
        ("height", "width", "shape", "declared"),
        [
            (128, 128, (130, 300), False),
            (128, 128, (5, 129), False),
            (128, 128, (300, 7), False),
            (64, 64, (65, 193), True),
            (48, 48, (100, 100), True),
            (16, 16, (17, 1001), False),
            (1, 32, (9, 96), False),
            (1, 48, (9, 1008), False),
            (1, 32, (9, 100), True),
        ],
    )
    def test_ragged_ones(self, format, height, width, shape, declared, file):
        weight = tiles(format, height, width, shape)
        if declared:
            name = "int8_blockwise" if format == "int8" else "float8_e4m3fn_blockwise"
            weight.parts["comfy_quant"] = marker(format=name, group_size=width)
        tensors = {"a.weight": weight}
        model = load_tree(tensors, file)
        assert_holds(model, tensors)
        check_products(model.a, weight.values)
        fw.save(model, file)
        assert_holds(loaded(lambda: tree(tensors), file), tensors)

    def test_a_grid_that_two_sizes_explain_needs_its_marker(self, file):
        tensors = {"a.weight": tiles("int8", 192, 192, (384, 384))}
        with pytest.raises(ValueError, match="group_size"):
            load_tree(tensors, file)
        tensors["a.weight"].parts["comfy_quant"] = marker(format="int8_blockwise", group_size=192)
        assert_holds(load_tree(tensors, file), tensors)

    def test_merging_leaves_a_scale_for_each_row(self, file):
        model = load_tree({"a.weight": tiles("int8", 16, 16, (40, 64))}, file)
        fw.adapters(model).add(lora_for(model, ["a"]))
        fw.adapters(model).merge()
        fw.save(model, file)
        assert load_file(file)["a.weight_scale"].shape == (40, 1)


def test_merging_a_file_may_widen_a_layer_past_its_rotation(file, tmp_path, command):
    weight, up, down = convrot(64, (32, 64)), torch.randn(32, 4) / 20, torch.randn(4, 96) / 20
    lora, merged = tmp_path / "control.safetensors", tmp_path / "merged.safetensors"
    save_file({"img_in.lora_A.weight": down, "img_in.lora_B.weight": up}, lora)
    result = command("merge", write(file, {"img_in.weight": weight}), "--lora", lora, "-o", merged)
    assert result.returncode == 0, result.stderr
    model = nn.ModuleDict({"img_in": nn.Linear(96, 32, bias=False)})
    fw.load(model, merged)
    assert error(model.img_in.weight, functional.pad(weight.values, (0, 32)) + up @ down) < 2e-2


@pytest.mark.parametrize("spelling", ["current", "legacy", "legacy without the request"])
def test_a_request_for_precise_products_survives_saving_and_converting(spelling, file, command):
    tensors = {"a.weight": torch.randn(8, 64).to(FP8)}
    if spelling == "current":
        mark = marker(format="float8_e4m3fn", full_precision_matrix_mult=True)
        extras = {"a.weight_scale": torch.tensor(0.5), "a.comfy_quant": mark}
    else:
        mark = torch.zeros(2 if spelling == "legacy" else 0).to(FP8)
        extras = {"a.scale_weight": torch.tensor(0.5), "scaled_fp8": mark}
    save_file(tensors | extras, file)
    outputs = [file.with_name(name) for name in ("saved", "fp8_e4m3", "int8")]
    fw.save(loaded(lambda: tree(tensors), file), outputs[0])
    for output in outputs[1:]:
        assert command("convert", file, "--to", output.name, "-o", output).returncode == 0
    for output in outputs:
        fields = json.loads(bytes(load_file(output)["a.comfy_quant"].tolist()))
        assert fields.get("full_precision_matrix_mult", False) == ("without" not in spelling)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_a_plain_cast_may_include_biases_and_norms(dtype, file):
    def build():
        return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32))

    tensors = {name: torch.randn_like(t).to(dtype) for name, t in build().state_dict().items()}
    model, plain, x = loaded(build, write(file, tensors)), build(), torch.randn(7, 64)
    plain.load_state_dict(tensors)
    assert error(model(x), plain(x)) < 1e-3
