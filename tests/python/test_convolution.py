"""Convolutions that go through the linear kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import flyweight as fw
from flyweight import _core
from support import error, lora_for, quantized_pair, with_lora

pairs = st.tuples(st.integers(0, 2), st.integers(0, 2))


@settings(max_examples=25)
@given(
    st.sampled_from(["int8", "fp8_e4m3", "bf16"]),
    st.tuples(st.integers(96, 300), st.integers(96, 130)),
    st.sampled_from([(3, 3), (1, 3), (2, 5)]),
    pairs,
    st.tuples(st.integers(1, 2), st.integers(16, 50), st.integers(16, 40)),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.booleans(),
)
def test_it_matches_float64(format, channels, size, padding, sizes, layout, adapted):
    layer = nn.Conv2d(*channels, size, padding=padding, bias=adapted)
    model, plain = quantized_pair(nn.Sequential(layer), format)
    if adapted:
        fw.adapters(model).add(lora := lora_for(model, ["0"], size=0.03))
        plain = with_lora(plain, lora)
    x = torch.randn(sizes[0], channels[0], *sizes[1:]).contiguous(memory_format=layout)
    with torch.no_grad():
        output = model(x)
        assert output.is_contiguous(memory_format=layout)
        assert 1e-5 < error(output, plain.double()(x.double())) < 1e-3  # f32 would be nearer


def test_nan_and_huge_values_reach_only_their_neighbours():
    model, plain = quantized_pair(nn.Conv2d(96, 96, 3, padding=1), "int8")
    x = torch.randn(2, 96, 20, 20)
    x[0, 5, 7, 19] = 1e5
    with torch.no_grad():
        assert error(model(x)[1:], plain(x)[1:]) < 1e-3 and error(model(x), plain(x)) < 1e-3
        x[0, 5, 19, 19] = torch.nan
        assert torch.equal(model(x).isnan(), plain(x).isnan())


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": "same"}]
)
def test_other_convolutions_are_torch_s(options, monkeypatch):
    monkeypatch.delattr(_core, "convolution_on_cpu")
    model, plain = quantized_pair(nn.Conv2d(192, 192, 3, **options), "int8")
    x = torch.randn(1, 192, 20, 20)
    with torch.no_grad():
        assert error(model(x), plain(x)) < 1e-6
