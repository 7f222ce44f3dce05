"""Adding, changing, merging and removing adapters."""

import gc
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import (
    EIGHT_BIT,
    error,
    lora_for,
    peak_growth_bytes,
    quantized_pair,
    resident_bytes,
    same,
    small_net,
    snapshot,
    with_lora,
)
from tiny_models import flux, gpt2, run, unet


@pytest.mark.parametrize("format", [*EIGHT_BIT, "bf16"])
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_stack_matches_float64_on_quantized_and_kept_layers(format, tokens):
    model, plain = quantized_pair(small_net(), format, keep="3.")
    for strength, rank, alpha in [(0.8, 16, 1), (-0.3, 16, 64.0), (2.0, 3, None)]:
        lora = lora_for(plain, ["0", "3"], rank, 0.03, alpha)
        report = fw.adapters(model).add(lora, strength)
        assert (report.ranks, report.scales) == ([rank], [(alpha or rank) / rank])
        plain = with_lora(plain.double(), lora, strength)
    x = torch.randn(tokens, 96)
    assert error(model(x), plain(x.double())) < 1e-3


def test_a_delta_far_below_one_step_is_live_in_full(pair):
    model, plain = pair
    lora, x = lora_for(plain, ["0"], size=0.005), torch.randn(40, 96)
    before = model[0](x)
    fw.adapters(model).add(lora)
    assert error(model[0](x) - before, with_lora(plain, lora)[0](x) - plain[0](x)) < 0.01


def test_lokr_and_lora_never_form_the_delta():
    layer = nn.Linear(4096, 4096)
    fw.quantize(layer, "int8")
    fw.adapters(layer).add({"lokr_w1": torch.randn(16, 16), "lokr_w2": torch.randn(256, 256)})
    fw.adapters(layer).add(
        {"lora_A.weight": torch.randn(8, 4096), "lora_B.weight": torch.randn(4096, 8)}
    )
    x = torch.randn(32, 4096)
    layer(x)
    assert peak_growth_bytes(lambda: layer(x)) < 4096 * 4096 / 2


@pytest.mark.parametrize("quantized", [False, True])
def test_strength_zero_and_removal_give_the_same_bits(quantized):
    model = flux()
    if quantized:
        fw.quantize(model, "int8")
    before, parameters = run(model), list(model.parameters())
    stack = fw.adapters(model)
    stack.add(lora_for(model, ["proj_out", "transformer_blocks.0.attn.to_q"]), name="a")
    assert not torch.equal(run(model), before)
    stack.set_strength("a", 0)
    assert torch.equal(run(model), before)
    stack.remove("a")
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(run(model), before)


def test_a_hundred_random_operations_end_where_they_began(pair):
    model, plain = pair
    before, x = snapshot(model), torch.randn(20, 96)
    output = model(x)
    loras = {
        name: lora_for(plain, layers)
        for name, layers in {"a": ["0"], "b": ["0", "3"], "c": ["3"]}.items()
    }
    stack, choose = fw.adapters(model), random.Random(0)
    for _ in range(100):
        name = choose.choice("abc")
        operations = [
            stack.merge,
            stack.unmerge,
            lambda n=name: stack.add(loras[n], choose.random(), n),
        ]
        if name in stack:
            operations += [
                lambda n=name: stack.remove(n),
                lambda n=name: stack.set_strength(n, choose.random()),
            ]
        choose.choice(operations)()
        expected = plain
        for report in stack.values():
            expected = with_lora(expected, loras[report.name], report.strength)
        assert error(model(x), expected(x)) < (0.07 if stack.merged else 1e-3)
    stack.clear()
    assert same(snapshot(model), before)
    assert torch.equal(model(x), output)


def test_every_order_of_calls_gives_the_same_model(file):
    plain = small_net()
    lora = lora_for(plain, ["0", "3"])
    fw.save(plain, file)
    calls = [
        lambda m: fw.load(m, file),
        lambda m: fw.quantize(m, "int8"),
        lambda m: fw.adapters(m).add(lora, name="a"),
        lambda m: m.double(),
    ]
    results = []
    for order in itertools.permutations(calls):
        with fw.empty():
            model = small_net()
        for call in order:
            call(model)
        live = snapshot(model)
        fw.adapters(model).remove("a")
        results.append((live, snapshot(model)))
    assert all(same(live, results[0][0]) and same(base, results[0][1]) for live, base in results)
    assert (
        error(
            results[0][0]["0.weight"] - results[0][1]["0.weight"],
            with_lora(plain, lora)[0].weight - plain[0].weight,
        )
        < 1e-5
    )


def test_an_adapter_on_one_tied_layer_stays_out_of_the_other(file):
    model, plain = quantized_pair(gpt2(), "int8")
    lora = lora_for(plain, ["lm_head"])
    fw.adapters(model).add(lora, name="a")
    assert error(run(model), run(with_lora(plain, lora))) < 1e-3
    assert torch.equal(model.transformer.wte.weight, plain.transformer.wte.weight)
    fw.adapters(model).merge()
    fw.save(model, file)
    fw.load(loaded := gpt2(), file)
    assert torch.equal(run(loaded), run(model))
    fw.adapters(model).remove("a")
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_bias_appears_on_a_layer_without_one_and_goes_again():
    layer = nn.Conv2d(3, 4, 1, bias=False)
    x, change = torch.randn(1, 3, 4, 4), torch.randn(4)
    before = layer(x)
    fw.adapters(layer).add({"diff_b": change}, 0.5, "a")
    torch.testing.assert_close(layer(x), before + 0.5 * change.view(4, 1, 1))
    fw.adapters(layer).remove("a")
    assert layer.bias is None


def test_a_control_lora_widens_flux_and_stacks_with_ordinary_ones():
    model, plain = quantized_pair(flux(), "int8")
    wide = flux(in_channels=32, out_channels=16)
    wide.load_state_dict(
        plain.state_dict()
        | {"x_embedder.weight": nn.functional.pad(plain.x_embedder.weight, (0, 16))}
    )
    control, style = lora_for(wide, ["x_embedder"]), lora_for(plain, ["x_embedder"])
    fw.adapters(model).add(control, name="control")
    fw.adapters(model).add(style)
    padded = style | {
        "x_embedder.lora_A.weight": nn.functional.pad(style["x_embedder.lora_A.weight"], (0, 16))
    }
    assert model.config.in_channels == model.x_embedder.in_features == 32
    assert error(run(model), run(with_lora(with_lora(wide, control), padded))) < 1e-3
    fw.adapters(model).remove("control")
    assert error(run(model), run(with_lora(plain, style))) < 1e-3


def test_adding_a_file_again_sets_its_strength_and_namesakes_do_not_collide(pair, tmp_path):
    model, plain = pair
    loras, paths = (
        [lora_for(plain, ["0"]) for _ in range(2)],
        [tmp_path / d / "style.safetensors" for d in "ab"],
    )
    for lora, path in zip(loras, paths, strict=True):
        path.parent.mkdir()
        save_file(lora, path)
    stack, reads = fw.adapters(model), []
    stack.add(paths[0])
    key = stack.cache_key()
    stack.add(str(paths[0]), 0.5, progress=lambda *step: reads.append(step))
    assert not reads
    assert stack.cache_key() != key
    assert stack.add(paths[1]).name == "style-2"
    with pytest.raises(ValueError, match="Another adapter is called 'style'"):
        stack.add(paths[1], name="style")
    assert (
        error(model[0].weight, with_lora(with_lora(plain, loras[0], 0.5), loras[1])[0].weight)
        < 1e-6
    )
    stack.remove("style-2")
    stack.set_strength("style", 1)
    assert stack.cache_key() == key

    save_file(retrained := lora_for(plain, ["0"], rank=5), paths[0])
    stack.add(paths[0], progress=lambda *step: reads.append(step))
    assert reads == [(1, 1)]
    assert error(model[0].weight, with_lora(plain, retrained)[0].weight) < 1e-6


@pytest.mark.parametrize(
    ("strengths", "kind"),
    [
        ({"a": 0.1, "typo": 1}, KeyError),
        ({"a": 0.1, "b": float("nan")}, ValueError),
        ({"a": 0.1, "b": "1"}, TypeError),
        ({"a": 0.1, "b": 1e300}, ValueError),
    ],
)
def test_strengths_change_all_or_none(pair, strengths, kind):
    model, plain = pair
    stack = fw.adapters(model)
    for name in "ab":
        stack.add(lora_for(plain, ["0"]), name=name)
    before = snapshot(model)
    with pytest.raises(kind):
        stack.set_strength(strengths)
    assert same(snapshot(model), before)
    stack.set_strength({"a": 0, "b": torch.tensor(0.0)})
    assert same(snapshot(model), snapshot(plain))


def test_saving_with_live_adapters_says_that_they_are_left_out(pair, file):
    model, plain = pair
    fw.adapters(model).add(lora_for(plain, ["0"]))
    with pytest.warns(fw.AdapterWarning, match="merge"):
        fw.save(model, file)
    fw.load(loaded := small_net(), file)
    assert same(snapshot(loaded), snapshot(plain))


class TestMerge:
    @pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
    def test_a_twentieth_of_a_step_survives(self, format):
        model = nn.Sequential(nn.Linear(1024, 1024))
        nn.init.normal_(model[0].weight, std=0.02)
        model, plain = quantized_pair(model, format)
        base = plain[0].weight.detach().double()
        step = base.abs().amax(1).mean() / 127 if format == "int8" else base.abs().median() / 8
        lora = lora_for(plain, ["0"], rank=16, size=float(step / 20 / 4) ** 0.5)
        delta = with_lora(plain.double(), lora)[0].weight.detach() - base
        stack = fw.adapters(model)
        stack.add(lora)
        report = stack.merge()
        kept = float(((model[0].weight.double() - base) * delta).sum() / delta.square().sum())
        assert 0.9 < kept < 1.1
        assert report.kept == pytest.approx(kept, abs=1e-3)
        assert report.noise == pytest.approx(
            error(model[0].weight.double() - base, delta), rel=1e-3
        )
        assert model[0].weight.format == format
        assert stack.merge("nearest").kept < 0.5

    def test_is_idempotent_and_undone_exactly(self, pair):
        model, plain = pair
        stack = fw.adapters(model)
        stack.add(lora_for(plain, ["0", "3"]))
        live = snapshot(model)
        assert stack.merge().merged == 2
        merged = snapshot(model)
        stack.merge()
        assert same(snapshot(model), merged)
        assert same(model.state_dict(), merged)
        with pytest.raises(RuntimeError, match="merged"):
            model.load_state_dict(merged)
        stack.unmerge()
        assert same(snapshot(model), live)

    def test_an_interrupted_merge_or_add_changes_nothing(self, pair):
        model, plain = pair
        stack = fw.adapters(model)
        stack.add(lora_for(plain, ["0", "3"]), name="a")
        before = snapshot(model)

        def interrupt(done, total):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            stack.merge(progress=interrupt)
        with pytest.raises(KeyboardInterrupt):
            stack.add(lora_for(plain, ["0", "3"]), progress=interrupt)
        assert (list(stack), stack.merged) == (["a"], False)
        assert same(snapshot(model), before)

    def test_a_change_that_cannot_be_merged_changes_nothing(self):
        model, plain = quantized_pair(small_net(), "f16")
        stack, lora = fw.adapters(model), lora_for(plain, ["0", "3"])
        stack.add(lora, name="a")
        stack.merge()
        before = snapshot(model)
        for change in (
            lambda: stack.add(lora, 1e9),
            lambda: stack.add(lora, 1e9, "a"),
            lambda: stack.set_strength("a", 1e9),
        ):
            with pytest.raises(ValueError, match="f16 cannot hold"):
                change()
            assert [(report.name, report.strength) for report in stack.values()] == [("a", 1)]
            assert same(snapshot(model), before)

    def test_keeps_no_copy_of_weights_that_came_from_a_file(self, file):
        layers, width = 16, 2048
        model = nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(layers)])
        fw.quantize(model, "fp8_e4m3")
        fw.save(model, file)
        fw.load(model, file)
        fw.adapters(model).add(lora_for(model, map(str, range(layers))))
        assert peak_growth_bytes(fw.adapters(model).merge) < (layers + 4) * width * width


def test_cycles_of_adding_and_removing_leak_nothing():
    model = nn.Sequential(nn.Linear(1024, 1024))
    fw.quantize(model, "int8")
    lora = lora_for(model, ["0"], rank=256)

    def cycles(count):
        for _ in range(count):
            fw.adapters(model).add(lora)
            fw.adapters(model).merge()
            fw.adapters(model).clear()
        gc.collect()
        return resident_bytes()

    settled = cycles(5)
    assert cycles(40) - settled < 20e6  # a leak would be 3 MB a cycle


class TestOtherCallsOnAnAdaptedModel:
    def test_fused_projections_are_refused_instead_of_missed(self):
        model = unet()
        lora = lora_for(model, ["mid_block.attentions.0.transformer_blocks.0.attn1.to_v"])
        stack, expected = fw.adapters(model), run(with_lora(model, lora))
        stack.add(lora, name="a")
        model.fuse_qkv_projections()
        for change in (stack.clear, lambda: stack.set_strength("a", 0), lambda: stack.add(lora)):
            with pytest.raises(RuntimeError, match="unfuse_qkv_projections"):
                change()
        assert error(run(model), expected) < 1e-5

    def test_the_same_file_reaches_models_that_are_new_to_it(self, file):
        save_file(lora_for(small_net(), ["0"]), file)
        pipe = SimpleNamespace(
            components={"transformer": small_net(), "transformer_2": small_net()}
        )
        fw.adapters(pipe.components["transformer_2"]).add(file, 0.5)
        key = fw.adapters(pipe).cache_key()
        for _ in range(2):
            pipe.components["transformer"] = small_net()
            fw.adapters(pipe).add(file)
            assert [fw.adapters(m)["model"].strength for m in pipe.components.values()] == [1, 0.5]
        assert fw.adapters(pipe).cache_key() != key

    def test_adding_again_keeps_the_order(self, pair, file):
        model, plain = pair
        save_file(lora_for(plain, ["0"]), file)
        stack = fw.adapters(model)
        stack.add(file)
        stack.add(lora_for(plain, ["0"]), name="later")
        stack.add(file, strict=True)
        assert list(stack) == ["model", "later"]

    def test_a_stack_covers_what_was_added_to_its_parts(self, pair):
        model, plain = pair
        fw.adapters(model[0]).add({key[2:]: value for key, value in lora_for(plain, ["0"]).items()})
        assert fw.adapters(model).merge().merged == len(fw.adapters(model)) == 1
        fw.adapters(model).clear()
        assert same(snapshot(model), snapshot(plain))

    def test_a_freeze_outlasts_the_adapter(self):
        model = small_net()
        fw.adapters(model).add(lora_for(model, ["0"]))
        model.double().requires_grad_(False)
        fw.adapters(model).clear()
        assert not any(parameter.requires_grad for parameter in model.parameters())

    @pytest.mark.parametrize("layer", ["lm_head", "transformer.wte"])
    def test_tying_neither_drops_nor_leaks_it(self, layer):
        model = gpt2()
        fw.adapters(model).add(lora_for(model, [layer]))
        expected = run(model)
        model.tie_weights()
        assert torch.equal(run(model), expected)
        fw.adapters(model).clear()
        assert model.lm_head.weight is model.transformer.wte.weight

    @pytest.mark.parametrize("assign", [False, True])
    def test_load_state_dict_goes_beneath_it(self, assign):
        model, donor = (nn.Sequential(nn.Linear(8, 8, bias=False)) for _ in range(2))
        lora = lora_for(model, ["0"])
        fw.adapters(model).add(lora | {"0.diff_b": torch.ones(8)})
        model.load_state_dict(donor.state_dict(), assign=assign)
        torch.testing.assert_close(
            snapshot(model), snapshot(with_lora(donor, lora)) | {"0.bias": torch.ones(8)}
        )
