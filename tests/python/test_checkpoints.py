import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import flyweight as fw
from support import EIGHT_BIT, error, peak_growth_bytes, quantized_pair, same, small_net, snapshot
from tiny_models import gpt2, run

FP8 = torch.float8_e4m3fn


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def one_layer(inputs=64):
    return nn.ModuleDict({"a": nn.Linear(inputs, 64)})


@pytest.fixture
def tensors():
    return {"a.weight": (torch.randn(64, 64) * 50).to(FP8), "a.bias": torch.randn(64)}


@pytest.mark.parametrize("spelling", ["weight_scale", "scale_weight"])
@pytest.mark.parametrize("shape", [(), (1,), (64,), (64, 1)])
@pytest.mark.parametrize(
    "code_type", [FP8, torch.float8_e5m2, torch.int8, torch.bfloat16, torch.float32]
)
def test_scales_multiply_the_weight_and_never_the_bias(spelling, shape, code_type, tensors, file):
    codes = tensors["a.weight"].float().clamp(-128, 127).to(code_type)
    scale = (torch.rand(shape) * 1e-3).half()
    extras = {"scaled_fp8": torch.zeros(0).to(FP8), "a.scale_input": torch.tensor(7.0)}
    save_file(tensors | extras | {"a.weight": codes, f"a.{spelling}": scale}, file)
    model = one_layer()
    fw.load(model, file)
    for tokens in (1, 200):
        x = torch.randn(tokens, 64)
        expected = x.double() @ (codes.double() * scale.double().view(-1, 1)).T + tensors["a.bias"]
        assert error(model["a"](x), expected) < 1e-3
    fw.save(model, file)
    reloaded = one_layer()
    fw.load(reloaded, file)
    assert same(snapshot(reloaded), snapshot(model))


@pytest.mark.parametrize(
    ("format", "code_type", "scale_shape", "name"),
    [
        ("fp8_e4m3", FP8, (), "float8_e4m3fn"),
        ("fp8_e5m2", torch.float8_e5m2, (), "float8_e5m2"),
        ("int8", torch.int8, (64, 1), "int8_tensorwise"),
    ],
)
def test_saves_comfyuis_current_layout(format, code_type, scale_shape, name, file):
    model, plain = quantized_pair(one_layer(), format)
    fw.save(model, file, metadata={"title": 'a "quoted" 猫'})
    saved = load_file(file)
    assert set(saved) == {"a.weight", "a.bias", "a.weight_scale", "a.comfy_quant"}
    assert (saved["a.weight"].dtype, saved["a.weight_scale"].shape) == (code_type, scale_shape)
    assert json.loads(bytes(saved["a.comfy_quant"].tolist())) == {"format": name}
    assert torch.equal(saved["a.weight"].float() * saved["a.weight_scale"], plain["a"].weight)
    assert safe_open(file, "pt").metadata()["title"] == 'a "quoted" 猫'


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"b.weight_scale": torch.ones(())}, r"b\.weight_scale is unused"),
        ({"a.weight_scale": torch.ones(()), "a.scale_weight": torch.ones(())}, "two scales"),
        ({"a.weight_scale": torch.ones(1, 64)}, r"shape \[1, 64\]"),
        ({"a.weight_scale": torch.ones(8, 8)}, r"shape \[8, 8\]"),
        ({"a.weight_scale": torch.tensor(float("nan"))}, "NaN"),
        ({"a.weight": torch.ones(64, 64, dtype=torch.int8)}, "no weight_scale"),
        ({"a.weight": torch.ones(64, 64).to(torch.float8_e4m3fnuz)}, "FNUZ"),
        ({"a.comfy_quant": marker(format="float8_e4m3fn")}, "no weight_scale"),
        ({"a.comfy_quant": marker(format="nvfp4"), "a.weight_scale": torch.ones(())}, "nvfp4"),
        (
            {
                "a.comfy_quant": marker(format="int8_tensorwise", params={"convrot": True}),
                "a.weight_scale": torch.ones(()),
            },
            "convrot",
        ),
        ({"a.comfy_quant": marker(), "a.weight_scale": torch.ones(())}, "malformed"),
        ({"a.pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        ({"a.weight.absmax": torch.ones(64)}, "bitsandbytes"),
        ({"a.bias": None}, r"missing 1 of the model's 2 tensors: a\.bias"),
        ({"a.bias": torch.ones(65)}, r"\[65\] in the file and \[64\] in the model"),
        ({"b.weight": torch.ones(1)}, r"no place for: b\.weight"),
    ],
)
def test_a_file_that_does_not_fit_names_the_cause_and_changes_nothing(
    changes, cause, tensors, file
):
    save_file(
        {name: value for name, value in (tensors | changes).items() if value is not None}, file
    )
    model = one_layer()
    before = list(model.parameters())
    with pytest.raises(ValueError, match=cause) as raised:
        fw.load(model, file)
    assert str(file) in str(raised.value)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_rotation_declared_in_the_header_is_not_ignored(prefix, tensors, file):
    layers = {"layers": {"a": {"format": "int8_tensorwise", "convrot": True}}}
    tensors |= {"a.weight_scale": torch.ones(())}
    save_file(
        {prefix + name: value for name, value in tensors.items()},
        file,
        {"_quantization_metadata": json.dumps(layers)},
    )
    with pytest.raises(ValueError, match="convrot"):
        fw.load(one_layer(), file)


def test_files_that_are_absent_or_cut_short(tensors, file):
    with pytest.raises(FileNotFoundError, match=file.name):
        fw.load(one_layer(), file)
    with pytest.raises(ValueError, match="no safetensors file"):
        fw.load(one_layer(), file.parent)
    save_file(tensors, file)
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"truncated: it has {size - 1} bytes of {size}"):
        fw.load(one_layer(), file)


def test_wrong_arguments(tensors, file):
    save_file(tensors, file)
    with pytest.raises(TypeError, match="Module"):
        fw.load(file, one_layer())
    with pytest.raises(TypeError, match="path"):
        fw.load(one_layer(), tensors)
    with pytest.raises(ValueError, match=r"fw\.quantize"):
        fw.load(one_layer(), file, dtype=FP8)
    with pytest.raises(FileNotFoundError):
        fw.save(one_layer(), file.parent / "absent" / "model.safetensors")
    with pytest.raises(IsADirectoryError):
        fw.save(one_layer(), file.parent)


def test_leftovers_are_listed_when_allowed(tensors, file):
    save_file(tensors | {"b.weight": torch.ones(1)}, file)
    assert fw.load(one_layer(), file, strict=False).unused == ["b.weight"]


@pytest.mark.parametrize("name", ["a b: ü 猫.SAFETENSORS", "blob", "caf\udce9.safetensors"])
def test_any_file_name_and_a_comfyui_prefix(name, tensors, file):
    save_file({f"model.diffusion_model.{key}": value for key, value in tensors.items()}, file)
    (file.parent / name).symlink_to(file)
    model = one_layer()
    fw.load(model, str(file.parent / name))
    assert torch.equal(model["a"].weight, tensors["a.weight"].float())


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("mmap", [True, False])
def test_unaligned_data(padding, mmap, file):
    plain, model = small_net(), small_net()
    save_file(plain.state_dict(), file)
    raw = file.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    file.write_bytes(
        (end - 8 + padding).to_bytes(8, "little") + raw[8:end] + b" " * padding + raw[end:]
    )
    fw.load(model, file, mmap=mmap)
    assert same(snapshot(model), snapshot(plain))


class TestShards:
    def test_a_rotation_declared_in_any_of_them_is_not_ignored(self, index, tensors, tmp_path):
        save_file(
            tensors, tmp_path / "one.safetensors", {"_quantization_metadata": '{"layers":{}}'}
        )
        rotated = json.dumps(
            {"layers": {"model.a": {"format": "int8_tensorwise", "convrot": True}}}
        )
        save_file(
            {"a.weight_scale": torch.ones(())},
            tmp_path / "two.safetensors",
            {"_quantization_metadata": rotated},
        )
        (tmp_path / "x.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        with pytest.raises(ValueError, match="convrot"):
            fw.load(one_layer(), tmp_path)

    @pytest.fixture
    def index(self, tensors, tmp_path):
        save_file(tensors, tmp_path / "one.safetensors")
        save_file({"a.weight_scale": torch.tensor(0.5)}, tmp_path / "two.safetensors")
        return dict.fromkeys(tensors, "one.safetensors") | {"a.weight_scale": "two.safetensors"}

    def test_a_layer_may_span_two_and_the_index_may_come_from_windows(
        self, index, tensors, tmp_path
    ):
        text = json.dumps({"weight_map": index}, indent=1).replace("\n", "\r\n")
        (tmp_path / "x.safetensors.index.json").write_text(text, encoding="utf-8-sig")
        model = one_layer()
        fw.load(model, tmp_path)
        assert torch.equal(model["a"].weight, tensors["a.weight"].float() / 2)

    @pytest.mark.parametrize(
        ("shard", "kind", "cause"),
        [
            ("../one.safetensors", ValueError, "not a file beside it"),
            ("three.safetensors", FileNotFoundError, "three"),
            ("two.safetensors", ValueError, "does not hold it"),
        ],
    )
    def test_a_wrong_index(self, shard, kind, cause, index, tmp_path):
        path = tmp_path / "model.safetensors.index.json"
        path.write_text(json.dumps({"weight_map": index | {"a.bias": shard}}))
        with pytest.raises(kind, match=cause):
            fw.load(one_layer(), path)


def test_tied_weights_are_stored_once_and_untied_only_if_the_file_says_so(file):
    model = gpt2()
    fw.save(model, file)
    saved = load_file(file)
    assert "lm_head.weight" not in saved
    for head, tied in (
        (saved["transformer.wte.weight"].clone(), True),
        (torch.ones(1100, 64), False),
    ):
        save_file(saved | {"lm_head.weight": head}, other := file.with_name(f"{tied}"))
        fw.load(loaded := gpt2(), other)
        assert (loaded.lm_head.weight is loaded.transformer.wte.weight) == tied
        assert torch.equal(loaded.lm_head.weight, head)


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_quantizing_before_loading_equals_quantizing_after(format, file):
    model = gpt2()
    fw.save(model, file)
    fw.quantize(model, format)
    with fw.empty():
        early = gpt2()
    fw.quantize(early, format)
    fw.load(early, file)
    assert torch.equal(run(early), run(model))


def test_saving_over_the_mapped_file_is_safe(file):
    model, plain = quantized_pair(small_net(), "int8")
    fw.save(model, file)
    fw.load(model, file)
    fw.save(model, file)
    fw.save(small_net(), file)
    assert same(snapshot(model), snapshot(plain))


@pytest.mark.parametrize(
    ("stored_type", "mmap"), [(FP8, True), (FP8, False), (torch.bfloat16, True)]
)
def test_loading_and_running_never_hold_two_copies(stored_type, mmap, file):
    layers, width = 24, 2048
    weight = torch.randn(width, width).div_(45).to(stored_type)
    save_file({f"{i}.weight": weight.clone() for i in range(layers)}, file)
    with fw.empty():
        model = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(layers)])
    fw.quantize(model, "fp8_e4m3")

    def work():
        fw.load(model, file, mmap=mmap)
        model(torch.randn(32, width))

    assert peak_growth_bytes(work) < 1.15 * layers * width * width
