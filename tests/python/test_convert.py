"""`flyweight convert`, and `merge` on the same layouts."""

import json
import re
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tiny_models
from originals import ORIGINALS, bfl_flux, convert_flux
from packed import BLOCKS, KINDS, assert_holds, blocks, read_as_comfyui, tree, values_of, write
from support import error, loaded, lora_for, peak_growth_bytes, rounded

TARGETS = {
    "f32": (torch.float32, 1e-6),
    "f16": (torch.float16, 5e-4),
    "bf16": (torch.bfloat16, 4e-3),
    "fp8_e4m3": (torch.float8_e4m3fn, 0.03),
    "fp8_e5m2": (torch.float8_e5m2, 0.07),
    "int8": (torch.int8, 0.02),
    "int8_convrot": (torch.int8, 0.02),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def convert(command, file, out):
    """Converts these tensors, and gives the output's as the safetensors package reads them."""

    def run(tensors, format, *options, metadata=None):
        result = command(
            "convert", write(file, tensors, metadata), "--to", format, "-o", out, *options
        )
        assert result.returncode == 0, result.stderr
        run.result = result
        return {name: tensor.clone() for name, tensor in load_file(out).items()}

    return run


def quantized_names(tensors):
    return {name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")}


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_becomes_every_format_in_comfyuis_layout(kind, convert):
    tensors = {"a.weight": KINDS[kind]((20, 1024)), "a.bias": torch.randn(20)}
    for format, (dtype, tolerance) in TARGETS.items():
        saved = convert(tensors, format)
        assert saved["a.weight"].dtype == dtype
        assert_holds(read_as_comfyui(saved), tensors, tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", [None, "int8_convrot", "bf16"])
def test_merging_into_every_layout(kind, format, command, file, out):
    tensors = {f"{name}.weight": KINDS[kind]((20, 1024)) for name in "ab"}
    lora = lora_for(tree(tensors), ["a"], size=0.2)
    options = ["--lora", write(file.with_name("lora"), lora), *(["--to", format] if format else [])]
    result = command("merge", write(file, tensors), *options, "-o", out)
    assert result.returncode == 0, result.stderr
    expected = values_of(tensors)
    expected["a.weight"] = expected["a.weight"] + lora["a.lora_B.weight"] @ lora["a.lora_A.weight"]
    coarse = format is None and tensors["a.weight"].format.startswith("fp8")
    assert_holds(loaded(lambda: tree(tensors), out), expected, 0.09 if coarse else 0.03)
    if kind in BLOCKS or format:
        assert_holds(read_as_comfyui(load_file(out)), expected, 0.03)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "int8", "f16", "bf16"])
def test_runs_of_rows_round_as_the_whole_tensor_would(format, convert):
    weight = torch.randn(1100, 4096)
    weight[-1, -1] = 9
    saved = read_as_comfyui(convert({"a.weight": weight}, format))
    assert error(saved["a.weight"], rounded(weight, format)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_runs_of_rows_may_begin_within_a_tile(kind, convert):
    weight = KINDS[kind]((256, 1024))
    assert error(convert({"a.weight": weight}, "f32")["a.weight"], weight.values) < 1e-6


def test_runs_of_rows_are_rotated_and_measured_as_a_whole(convert):
    weight = torch.randn(300, 4096) * torch.rand(300, 1)
    actual = error(
        read_as_comfyui(convert({"a.weight": weight}, "int8_convrot"))["a.weight"], weight
    )
    assert actual < 0.01
    reported = float(re.search(r"([\d.]+)%", convert.result.stdout)[1])
    assert reported == pytest.approx(100 * actual, abs=0.006)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("flux", r"(double|single)_blocks\."),
        ("wan", r"blocks\.\d\.(self_attn|cross_attn|ffn)\."),
        ("sdxl_unet", r".*\.transformer_blocks\."),
        ("vae", "nothing"),
    ],
)
def test_only_linear_layers_in_blocks_are_quantized(name, pattern, convert, out):
    build, original, converted = ORIGINALS[name]()
    saved = convert(original, "int8")
    matrices = {n for n, t in original.items() if t.dim() == 2 and re.match(pattern, n)}
    assert quantized_names(saved) == matrices
    assert all(torch.equal(saved[n], t) for n, t in original.items() if n not in matrices)
    assert_holds(loaded(build, out), converted, 0.01)
    assert bool(quantized_names(convert(converted, "int8"))) == bool(matrices)


def test_each_model_of_an_all_in_one_file_has_its_own_policy(convert):
    parts = {
        "model.diffusion_model.": bfl_flux(),
        "text_encoders.t5xxl.transformer.": tiny_models.t5().state_dict(),
        "vae.": ORIGINALS["vae"]()[2],
    }
    tensors = {prefix + n: t for prefix, part in parts.items() for n, t in part.items()}
    linear = r"(double|single)_blocks\.|SelfAttention\.[qkvo]\.|DenseReluDense"
    expected = {n for n, t in tensors.items() if t.dim() == 2 and re.search(linear, n)}
    assert quantized_names(convert(tensors, "fp8")) == expected


def test_blocks_that_are_kept_become_f16(convert, out):
    original = bfl_flux()
    kept = ["time_in.in_layer.weight", "single_blocks.1.linear2.weight"]
    for name in [*kept, "single_blocks.0.linear2.weight"]:
        original[name] = blocks("q4_1", original[name].shape)
    original["img_in.weight"] = blocks("q6_k", (64, 16))
    saved = convert(original, "int8_convrot", "--keep", "single_blocks.1.", "--keep", "txt_mod")
    assert all(saved[name].dtype == torch.float16 for name in [*kept, "img_in.weight"])
    assert safe_open(out, "pt").metadata()["format"] == "pt"
    assert not any("single_blocks.1." in n or "txt_mod" in n for n in quantized_names(saved))
    assert_holds(loaded(tiny_models.flux, out), convert_flux(values_of(original)), 0.01)


def test_the_report_gives_sizes_and_the_worst_errors(convert, file, out):
    tensors = {f"{i}.weight": torch.randn(64, 256) for i in range(8)}
    for i, weight in enumerate(tensors.values()):
        weight[:, 0] = 3 * i
    saved = read_as_comfyui(convert(tensors, "int8"))
    report = convert.result.stdout
    sizes = [f"{path.stat().st_size / 1024:.1f} KiB" for path in (out, file)]
    assert f"{out}: {sizes[0]}, from {sizes[1]}." in report
    assert "int8: 8 tensors, 130.0 KiB" in report
    listed = re.findall(r"([\d.]+)% +(\S+)", report)
    assert [name for _, name in listed] == [f"{i}.weight" for i in (7, 6, 5, 4, 3)]
    for percent, name in listed:
        assert float(percent) == pytest.approx(100 * error(saved[name], tensors[name]), abs=0.006)


@pytest.mark.parametrize("format", ["int8_convrot", "fp8_e4m3"])
def test_the_reported_error_is_against_the_inputs_values(format, convert):
    for kind in ("convrot_16", "q4_k", "fp8_tiles"):
        weight = KINDS[kind]((20, 256))
        saved = read_as_comfyui(convert({"a.weight": weight}, format))
        percent = re.search(r"([\d.]+)%|$", convert.result.stdout)[1] or 0
        assert float(percent) == pytest.approx(
            100 * error(saved["a.weight"], weight.values), abs=0.006
        )


def test_converting_twice_rounds_once(convert):
    once = convert({"a.weight": torch.randn(8, 64)}, "int8_convrot")
    twice = convert(once, "int8_convrot")
    assert all(torch.equal(once[name], twice[name]) for name in once)
    assert "No value was rounded" in convert.result.stdout


@pytest.mark.parametrize("format", TARGETS)
def test_odd_tensors_and_metadata_pass_through(format, convert, out):
    tensors = {
        "scalar": torch.tensor(0.5),
        "ids": torch.arange(5),
        "mask": torch.tensor([True, False]),
        "no_rows.weight": torch.ones(0, 16),
        "no_columns.weight": torch.ones(16, 0),
        "zeros.weight": torch.zeros(4, 16),
        "one_row.weight": torch.ones(1, 16),
    }
    stale = json.dumps({"layers": {"zeros": {"format": "float8_e4m3fn"}}})
    saved = convert(tensors, format, metadata={"title": "猫", "_quantization_metadata": stale})
    assert_holds(read_as_comfyui(saved), {name: t.float() for name, t in tensors.items()})
    assert (saved["ids"].dtype, saved["mask"].dtype) == (torch.int64, torch.bool)
    metadata = safe_open(out, "pt").metadata()
    assert metadata["title"] == "猫"
    assert "_quantization_metadata" not in metadata


@pytest.mark.parametrize("format", ["int8", "int8_convrot", "fp8_e4m3", "f16"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_damaged_values_are_reported(format, value, convert):
    weight = torch.randn(8, 64)
    weight[3, 3] = value
    convert({"a.weight": weight}, format)
    assert "infinity or NaN in a.weight" in convert.result.stderr


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["-o", "out"], 2, "--to"),
        (["--to", "q4_k", "-o", "out"], 2, "int8_convrot"),
        (["--to", "int8", "-o", "out.GGUF"], 2, "writes safetensors"),
        (["--to", "int8", "-o", "model.safetensors"], 2, "is an input"),
        (["--to", "int8", "-o", "link"], 2, "is an input"),
        (["--to", "int8", "-o", "out", "--keep", "absent"], 2, "'absent' is no part"),
        (["--to", "int8", "-o", "absent/out"], 1, "No such file"),
    ],
)
def test_refusals_write_nothing(options, status, cause, command, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    content = write(file, {"a.weight": torch.ones(4, 4)}).read_bytes()
    file.with_name("link").symlink_to(file)
    result = command("convert", file, *options)
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
    assert sorted(path.name for path in file.parent.iterdir()) == ["link", file.name]
    assert file.read_bytes() == content


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8_convrot"])
def test_a_large_tensor_is_never_in_memory_whole(format, command, file, out):
    shape, size = [24576, 4096], 24576 * 4096 * 4
    header = json.dumps({"a.weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    with file.open("wb") as sparse:
        sparse.write(struct.pack("<Q", 256) + header.encode().ljust(256))
        sparse.truncate(8 + 256 + size)
    growth = peak_growth_bytes(lambda: command("convert", file, "--to", format, "-o", out))
    assert safe_open(out, "pt").get_slice("a.weight").get_shape() == shape
    out.unlink()
    assert growth < size / 5
