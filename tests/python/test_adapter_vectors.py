"""Every dialect and algebra, against weights that the trainers' own code computed."""

import copy
import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import flyweight as fw
from support import error, same, snapshot
from vectors import CASES, PARTLY_APPLIED, model_of

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
pytestmark = pytest.mark.filterwarnings("ignore::flyweight.AdapterWarning")


def assert_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def input_for(layer):
    shape = layer.weight.shape
    if isinstance(layer, nn.Embedding):
        return torch.randint(shape[0], (2, 5))
    if layer.weight.dim() > 2:
        return torch.randn(2, shape[1], *[size + 2 for size in shape[2:]])
    return torch.randn(2, 11, shape[1] if isinstance(layer, nn.Linear) else shape[0])


def test_there_are_31_cases():
    assert len(CASES) == 31


@each_case
def test_the_command_line_merges_it(case, file, command):
    result = command(
        "merge", case.base, "--lora", f"{case.adapter}:{case.strength}", "--to", "f32", "-o", file
    )
    assert result.returncode == 0, result.stderr
    assert ("skipped" in result.stderr) == (case.name in PARTLY_APPLIED)
    assert_weights(load_file(file), case.expected())


@each_case
def test_live_merged_and_removed(case, file):
    model = case.model()
    before, keys = snapshot(model), list(model.state_dict())
    stack = fw.adapters(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = stack.add(case.adapter, case.strength)
    assert len(caught) == bool(report.skipped) == (case.name in PARTLY_APPLIED)
    assert_weights(snapshot(model), case.expected())
    assert_weights(snapshot(pickle.loads(pickle.dumps(model))), case.expected())
    assert list(model.state_dict()) == keys
    assert same(model.state_dict(), before)

    stack.merge()
    fw.save(model, file)
    assert_weights(load_file(file), case.expected())
    stack.remove(report.name)
    assert same(snapshot(model), before)
    assert not any(isinstance(p, fw.StoredTensor) for p in model.parameters())


@each_case
@pytest.mark.parametrize("format", ["f32", "fp8_e4m3", "int8"])
def test_live_layers_give_the_outputs_of_the_stack_merged_into_f32(case, format, file, command):
    model = case.model()
    report = fw.adapters(model).add(case.adapter, case.strength)
    fw.quantize(model, format)  # after the adapter, which must not matter
    fw.save(model, file)
    merged_file = file.with_name("merged")
    command(
        "merge", file, "--lora", f"{case.adapter}:{case.strength}", "--to", "f32", "-o", merged_file
    )
    merged = model_of(load_file(merged_file))
    for name in {
        name.rpartition(".")[0] for name in report.parameters if name.endswith(("weight", "bias"))
    }:
        live = model.get_submodule(name)
        x = input_for(live)
        assert error(live(x), merged.get_submodule(name)(x)) < 2e-3, name


@each_case
def test_strength_zero_is_the_base(case):
    model = case.model()
    before = snapshot(model)
    fw.adapters(model).add(case.adapter, 0)
    for name, value in snapshot(model).items():
        base = before.get(name, torch.zeros_like(value))
        assert torch.equal(value[tuple(map(slice, base.shape))], base)


def test_a_stack_applies_in_order_and_forgets_what_is_removed():
    cases = [
        CASES[name]
        for name in ("net_oft", "net_lokr", "net_dora_output_axis", "net_glora", "net_ia3")
    ]

    def one_at_a_time(chosen):
        model = cases[0].model()
        for case in chosen:
            fw.adapters(model).add(case.adapter, case.strength)
            model = model_of(snapshot(model))
        return snapshot(model)

    model = cases[0].model()
    for case in cases:
        fw.adapters(model).add(case.adapter, case.strength, case.name)
    assert_weights(snapshot(model), one_at_a_time(cases))
    fw.adapters(model).remove("net_lokr")
    assert_weights(snapshot(model), one_at_a_time(cases[:1] + cases[2:]))


class TestFusedAdaptersOnSplitLayers:
    """Algebras that cannot be cut by rows see q, k and v joined, as their trainer did."""

    PARTS = tuple(f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv")

    @staticmethod
    def adapter(kind, width):
        rows = 3 * width
        tensors = {
            "lokr": {"lokr_w1": torch.randn(4, 2), "lokr_w2": torch.randn(rows // 4, width // 2)},
            "dora": {
                "lora_down.weight": torch.randn(2, width),
                "lora_up.weight": torch.randn(rows, 2),
                "dora_scale": torch.rand(1, width),
            },
            "oft": {"oft_blocks": torch.randn(2, rows // 2, rows // 2)},
            "boft": {"oft_blocks": torch.randn(2, rows // 6, 6, 6)},
        }[kind]
        return {
            f"lora_unet_double_blocks_0_img_attn_qkv.{key}": value * 0.1
            for key, value in tensors.items()
        }

    def joined(self, model):
        return torch.cat([model.get_parameter(name) for name in self.PARTS])

    def expected(self, base, adapters):
        fused = model_of({"double_blocks.0.img_attn.qkv.weight": base})
        for adapter in adapters:
            fw.adapters(fused).add(adapter, 0.7)
        return next(fused.parameters()).clone()

    @pytest.mark.parametrize("kind", ["lokr", "dora", "oft", "boft"])
    def test_through_every_change_beneath_and_around_them(self, kind):
        model = CASES["flux_kohya_on_diffusers"].model()
        base = self.joined(model)
        earlier, later = self.adapter("lokr", base.shape[1]), self.adapter(kind, base.shape[1])
        stack = fw.adapters(model)
        stack.add(earlier, 0.7, "earlier")
        stack.add(later, 0.7, "later")
        assert_weights(self.joined(model), self.expected(base, [earlier, later]))
        layer = model.get_submodule("transformer_blocks.0.attn.to_k")
        x = input_for(layer)
        assert error(layer(x), nn.functional.linear(x, layer.weight.clone(), layer.bias)) < 1e-5

        twin = copy.deepcopy(model)
        fw.adapters(twin).remove("earlier")
        assert_weights(self.joined(twin), self.expected(base, [later]))
        fw.quantize(model.double().float(), "fp8_e5m2")
        base = torch.cat([model.state_dict()[name] for name in self.PARTS])
        assert_weights(self.joined(model), self.expected(base, [earlier, later]))
