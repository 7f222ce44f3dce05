"""Calls on one part of a model whose budget or adapters belong to the whole, and the reverse."""

import copy
import pickle
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import error, loaded, lora_for, rounded, with_lora
from tiny_models import flux


def chain(layers=24):
    return nn.Sequential(*[nn.Sequential(nn.Linear(128, 128)) for _ in range(layers)])


@pytest.fixture
def model(file):
    original = chain()
    fw.quantize(original, "fp8_e4m3")
    fw.save(original, file)
    return loaded(chain, file)


@pytest.fixture
def donor(tmp_path):
    """Other weights for one block, and their file."""
    block = chain(1)[0]
    save_file(block.state_dict(), tmp_path / "block.safetensors")
    return block, tmp_path / "block.safetensors"


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_loading_a_part_keeps_the_wholes_adapters_merged(model, donor, duplicate):
    block, path = donor
    lora = lora_for(model, ["3.0"])
    fw.adapters(model).add(lora)
    fw.adapters(model).merge()
    model = duplicate(model)
    fw.load(model[3], path)
    expected = with_lora(block, {key[2:]: value for key, value in lora.items()})
    assert error(model.state_dict()["3.0.weight"], expected[0].weight) < 1e-6


def test_quantizing_a_part_keeps_the_wholes_adapters_merged():
    model = chain(2)
    lora, plain = lora_for(model, ["1.0"]), copy.deepcopy(model)
    fw.adapters(model).add(lora)
    fw.adapters(model).merge()
    fw.quantize(model[1], "int8")
    plain[1][0].weight.data = rounded(plain[1][0].weight, "int8")
    assert error(model.state_dict()["1.0.weight"], with_lora(plain, lora)[1][0].weight) < 0.02


def test_loading_one_projection_reaches_an_adapter_that_joins_it_to_the_others(file):
    model, donor = flux(), nn.Linear(64, 64)
    save_file(donor.state_dict(), file)
    down, up, magnitude = torch.randn(2, 64) / 10, torch.randn(192, 2) / 10, torch.rand(1, 64)
    dora = {"lora_down.weight": down, "lora_up.weight": up, "dora_scale": magnitude}
    attention = model.transformer_blocks[0].attn
    joined = torch.cat([donor.weight, attention.to_k.weight, attention.to_v.weight]) + up @ down
    fw.adapters(model).add(
        {f"lora_unet_double_blocks_0_img_attn_qkv.{key}": value for key, value in dora.items()}
    )
    fw.load(attention.to_q, file)
    expected = joined * magnitude / joined.norm(dim=0)
    assert error(attention.to_k.weight, expected[64:128]) < 1e-5


def test_a_parts_adapter_acts_on_a_weight_that_the_whole_has_merged():
    model = chain(2)
    outer, inner = lora_for(model, ["1.0"]), lora_for(model[1], ["0"])
    base, x = with_lora(model, outer)[1], torch.randn(3, 128)
    fw.adapters(model).add(outer)
    fw.adapters(model).merge()
    fw.adapters(model[1]).add(inner, name="inner")
    assert error(model[1](x), with_lora(base, inner)(x)) < 1e-5
    fw.adapters(model[1]).set_strength("inner", -2)
    assert error(model[1](x), with_lora(base, inner, -2)(x)) < 1e-5
    assert error(model.state_dict()["1.0.weight"], with_lora(base, inner, -2)[0].weight) < 1e-6
    fw.adapters(model[1]).clear()
    assert error(model[1](x), base(x)) < 1e-5
    assert error(model.state_dict()["1.0.weight"], base[0].weight) < 1e-6


@pytest.mark.parametrize("call", ["load", "add"])
def test_a_change_to_a_part_cannot_slip_past_the_wholes_budget(model, file, call):
    x = torch.randn(3, 128)
    expected = model(x)
    whole = nn.Sequential(model)
    fw.place(whole, devices="cpu", ram="250KB", reserve=0)
    with pytest.raises(ValueError, match="too small"):
        if call == "load":
            fw.load(model, file, mmap=False)
        else:
            fw.adapters(model[3]).add(lora_for(model[3], ["0"], rank=256))
    assert torch.equal(model(x), expected)


def test_a_change_to_the_whole_cannot_slip_past_a_parts_budget(model):
    whole = nn.Sequential(model)
    fw.place(model, devices="cpu", ram="250KB", reserve=0)
    with pytest.raises(ValueError, match="too small"):
        fw.adapters(whole).add(lora_for(whole, ["0.3.0"], rank=256))


def test_a_dropped_model_is_freed_at_once(file, model):
    whole = loaded(chain, file)
    fw.place(whole, devices="cpu")
    fw.adapters(whole).add(lora_for(model, ["3.0"]))
    fw.quantize(whole[3], "int8")
    reference = weakref.ref(whole)
    del whole
    assert reference() is None
