import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import EIGHT_BIT, FP8_TYPES, error, quantized_pair, rounded, same, small_net, snapshot


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_all_256_codes_agree_with_ml_dtypes(format, dtype, file):
    codes = np.arange(256, dtype=np.uint8).reshape(256, 1)
    expected = codes.view(FP8_TYPES[format]).astype(np.float32)
    save_file({"weight": torch.from_numpy(codes).view(dtype)}, file)
    layer = nn.Linear(1, 256, bias=False)
    fw.load(layer, file)
    np.testing.assert_array_equal(layer.weight.numpy(), expected)
    np.testing.assert_array_equal(layer(torch.ones(1)).numpy(), expected[:, 0])

    finite = np.isfinite(expected[:, 0])
    layer.weight = nn.Parameter(torch.from_numpy(expected[finite]))
    fw.quantize(layer, format, scale="none")
    np.testing.assert_array_equal(
        layer.weight.numpy().view(np.uint32), expected[finite].view(np.uint32)
    )


@given(
    format=st.sampled_from([*EIGHT_BIT, "bf16"]),
    rows=st.integers(1, 70),
    columns=st.integers(1, 300),
    exponent=st.integers(-20, 20),
    seed=st.integers(0, 1000),
)
def test_weights_round_as_numpy_rounds_them(format, rows, columns, exponent, seed):
    values = (
        torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    )
    values[seed % rows] = 0
    layer = nn.Linear(columns, rows)
    layer.weight = nn.Parameter(values)
    fw.quantize(layer, format)
    assert torch.equal(layer.weight, rounded(values, format))


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize("shape", [(96,), (77, 96), (2, 257, 96), (2, 3, 1, 96), (0, 96)])
def test_linear_layers_take_any_rank(format, shape):
    model, plain = quantized_pair(small_net(), format)
    x = torch.randn(shape)
    torch.testing.assert_close(model(x), plain(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_memory_is_one_byte_a_weight(format):
    model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(3)])
    assert fw.quantize(model, format).stored_bytes < 1.02 * 3 * 1024 * 1024


def test_norms_biases_tables_and_buffers_stay_untouched():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(8, 8),
            "norm": nn.LayerNorm((4, 8)),
            "positions": nn.Embedding(77, 768),
            "embed_tokens": nn.Embedding(2000, 64),
            "words": nn.Embedding(2000, 64),
            "lora_A": nn.Linear(8, 2),
        }
    )
    model.table = nn.Parameter(torch.randn(6, 8))
    model.register_buffer("angles", torch.randn(8, 8))
    before = dict(model.named_parameters())
    report = fw.quantize(model, "fp8_e4m3")
    assert report.converted == {"linear.weight": "fp8_e4m3", "words.weight": "fp8_e4m3"}
    assert all(model.get_parameter(name) is before[name] for name in report.kept)
    assert report.kept["positions.weight"] == "small table"
    assert type(model.angles) is torch.Tensor
    assert "2 fp8_e4m3" in str(report)
    assert "threads" in str(fw.storage(model))


def test_keep_takes_names_and_classes_and_follows_ties():
    model = nn.ModuleDict(
        {
            "embed_tokens": nn.Embedding(2000, 64),
            "head": nn.Linear(64, 2000),
            "conv": nn.Conv2d(4, 4, 3),
            "wo": nn.Linear(8, 8),
        }
    )
    model["head"].weight = model["embed_tokens"].weight
    assert list(fw.quantize(model, "int8", keep=["embed", nn.Conv2d]).converted) == ["wo.weight"]
    assert (
        fw.quantize(model, "int8", keep="head").kept["embed_tokens.weight"] == "tied to head.weight"
    )
    with pytest.warns(UserWarning, match="typo"):
        fw.quantize(model, "int8", keep=["typo"])


def test_converting_twice_changes_nothing_and_forward_stays_the_classs_own():
    model = small_net()
    fw.quantize(model, "fp8_e4m3", scale="row")
    once = snapshot(model)
    fw.quantize(model, "fp8_e4m3")
    assert same(snapshot(model), once)
    assert type(model[0]) is nn.Linear
    assert "forward" not in vars(model[0])


def test_the_path_follows_the_weight_that_is_there_at_call_time():
    layer = nn.Linear(96, 8)
    fw.quantize(layer, "fp8_e4m3")
    layer.weight = nn.Parameter(torch.ones(8, 96))
    x = torch.randn(20, 96)
    assert torch.equal(layer(x), nn.functional.linear(x, torch.ones(8, 96), layer.bias))


def test_takes_a_model_that_was_cast_to_fp8():
    layer = nn.Linear(96, 8, bias=False).to(torch.float8_e4m3fn)
    values, x = layer.weight.float(), torch.randn(20, 96)
    fw.quantize(layer, "fp8_e4m3")
    assert error(layer(x), x @ values.T) < 1e-3


@pytest.mark.parametrize("spelling", ["FP8", "fp8-e4m3", " fp8_e4m3fn", torch.float8_e4m3fn])
def test_formats_as_people_type_them(spelling):
    assert fw.quantize(nn.Linear(4, 4), spelling).converted == {"weight": "fp8_e4m3"}


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"format": "int4"}, ValueError, "int4.*int8"),
        ({"format": 8}, TypeError, "format"),
        ({"format": "int8", "scale": "none"}, ValueError, "needs a scale"),
        ({"format": "bf16", "scale": "row"}, ValueError, "takes no scale"),
        ({"format": "fp8", "scale": "block"}, ValueError, "block"),
        ({"format": "int8", "keep": [3]}, TypeError, "keep"),
    ],
)
def test_wrong_arguments_name_the_cause_and_change_nothing(arguments, kind, cause):
    model = small_net()
    before = snapshot(model)
    with pytest.raises(kind, match=cause):
        fw.quantize(model, **arguments)
    assert same(snapshot(model), before)


def test_refuses_what_is_no_model():
    with pytest.raises(TypeError, match="str"):
        fw.quantize("model.safetensors", "int8")
