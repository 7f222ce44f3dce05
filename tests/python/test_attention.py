"""Quantized models' attention goes to the int16 kernel when it can, and is right either way."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flyweight as fw
from flyweight import _core
from support import error, lora_for, quantized_pair, with_lora
from tiny_models import flux, run, unet, wan


@pytest.fixture
def kernel_calls(monkeypatch):
    """Whether the kernel took each call that it was offered."""
    taken, kernel = [], _core.attention_on_cpu

    def record(*arguments):
        output = kernel(*arguments)
        taken.append(output is not None)
        return output

    monkeypatch.setattr(_core, "attention_on_cpu", record)
    return taken


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Linear(128, 3 * 128)

    def forward(self, x, **options):
        q, k, v = self.to_qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k, v, **options)


@pytest.mark.parametrize(
    ("build", "large"),
    [
        (
            flux,
            lambda: {"hidden_states": torch.randn(2, 600, 16), "img_ids": torch.rand(600, 3) * 9},
        ),
        (wan, lambda: {"hidden_states": torch.randn(1, 4, 4, 32, 32)}),
        (unet, lambda: {"sample": torch.randn(1, 4, 64, 64)}),
    ],
)
def test_diffusers_models_use_it(build, large, kernel_calls, compilations):
    model, plain = quantized_pair(build(), "int8")
    inputs = large()
    expected = run(plain, **inputs)
    assert not kernel_calls
    output = run(copy.deepcopy(model), **inputs)
    assert len(kernel_calls) >= 2
    assert all(kernel_calls)
    assert type(output) is torch.Tensor
    assert error(output, expected) < 1e-3
    if build is flux:
        compiled = torch.compile(model, fullgraph=True, backend=compilations)
        assert error(run(compiled, **inputs), expected) < 1e-3


@torch.no_grad()
@pytest.mark.parametrize(
    ("options", "gain", "taken"),
    [
        ({}, 1, [True]),
        ({"scale": 0.3}, 1, [True]),
        ({}, 12, [False]),
        ({"is_causal": True}, 1, []),
        ({"attn_mask": torch.eye(200) == 0}, 1, []),
    ],
)
def test_masks_and_huge_logits_are_left_to_torch(options, gain, taken, kernel_calls):
    model, plain = quantized_pair(Attention(), "fp8_e4m3")
    lora, x = lora_for(plain, ["to_qkv"], size=0.03), torch.randn(1, 200, 128) * gain
    fw.adapters(model).add(lora)
    assert error(model(x, **options), with_lora(plain, lora)(x, **options)) < 4e-3
    assert kernel_calls == taken


@torch.no_grad()
def test_values_that_a_model_caches_copy_as_ordinary_tensors():
    model, _ = quantized_pair(Attention(), "int8")
    values = model.to_qkv(torch.randn(1, 200, 128))
    assert type(values) is not torch.Tensor
    for duplicate in (copy.deepcopy(values), pickle.loads(pickle.dumps(values))):
        assert type(duplicate) is torch.Tensor
        assert torch.equal(duplicate, values)


def test_gradients_other_back_ends_and_wide_weights_are_left_to_torch(kernel_calls, file):
    model, plain = quantized_pair(Attention(), "int8")
    x = torch.randn(1, 200, 128, requires_grad=True)
    assert error(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, plain))) < 2e-3
    with torch.no_grad():
        with sdpa_kernel(SDPBackend.MATH):
            model(x)
        fw.save(plain, file)
        fw.load(wide := Attention(), file)
        assert torch.equal(wide(x), plain(x))
    assert not kernel_calls
