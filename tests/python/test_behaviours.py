"""What people expect from other runtimes' habits, and what those runtimes get wrong."""

import copy
import itertools
import json
import logging
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import (
    EIGHT_BIT,
    error,
    loaded,
    lora_for,
    quantized_pair,
    same,
    small_net,
    snapshot,
    with_lora,
)
from tiny_models import clip, flux, run, t5, wan_vae

Q = "transformer_blocks.0.attn.to_q"
CLIP_Q = "encoder.layers.0.self_attn.q_proj"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize(
    ("prefix", "component"),
    [
        ("lora_te_", "text_encoder"),
        ("lora_te3_", "text_encoder_3"),
        ("text_encoder.", "text_encoder"),
        ("text_encoder_2.", "text_encoder_2"),
        ("text_encoder_3.", "text_encoder_3"),
        ("te.", "text_encoder"),
        ("te1.", "text_encoder"),
        ("te2.", "text_encoder_2"),
    ],
)
def test_each_prefix_reaches_its_own_of_three_like_encoders(prefix, component):
    parts = {name: clip() for name in ("text_encoder", "text_encoder_2", "text_encoder_3")}
    layer = f"text_model.{CLIP_Q}"
    layer = prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)
    lora = {
        f"{layer}.lora_A.weight": torch.ones(2, 64),
        f"{layer}.lora_B.weight": torch.ones(64, 2),
    }
    (name,) = fw.adapters(SimpleNamespace(components=parts)).add(lora, strict=True).parameters
    assert name.partition(".")[0] == component


def test_a_dotted_name_wins_over_one_that_flattens_alike():
    model = nn.ModuleDict({"a_b": nn.Linear(8, 8), "a": nn.ModuleDict({"b": nn.Linear(8, 8)})})
    for name in ("a.b", "a_b"):
        assert fw.adapters(model).add(lora_for(model, [name])).parameters == [f"{name}.weight"]


@pytest.mark.parametrize(
    ("build", "shape", "trailing"),
    [
        (lambda: nn.Linear(6, 6), (6, 6), (1, 1)),
        (lambda: nn.Conv2d(6, 6, 1), (1, 6, 6, 6), ()),
        (lambda: nn.Conv3d(6, 6, 1), (1, 6, 6, 6, 6), ()),
    ],
)
def test_factors_of_another_rank_and_a_bias_delta_act_on_channels(build, shape, trailing):
    """Every axis has the same length, so a wrong one would raise nothing."""
    model, plain = quantized_pair(nn.Sequential(build()), "fp8_e4m3")
    lora, shift, x = lora_for(plain, ["0"], size=0.5), torch.randn(6), torch.randn(shape)
    expected = with_lora(plain, lora)
    expected[0].bias.data += shift
    reshaped = {key: value.reshape(*value.shape[:2], *trailing) for key, value in lora.items()}
    fw.adapters(model).add(reshaped | {"0.diff_b": shift}, strict=True)
    assert error(model[0](input=x), expected(x)) < 1e-3


def test_a_lora_and_a_full_delta_on_one_layer_add_up(pair):
    model, plain = pair
    lora, change, shift = lora_for(plain, ["0"]), torch.randn(128, 96) / 50, torch.randn(128)
    fw.adapters(model).add(lora | {"0.diff": change, "0.diff_b": shift}, 0.5, strict=True)
    expected, x = with_lora(plain, lora, 0.5), torch.randn(20, 96)
    expected[0].weight.data += 0.5 * change
    expected[0].bias.data += 0.5 * shift
    assert error(model(x), expected(x)) < 1e-3


@pytest.mark.parametrize("merged", [False, True])
def test_a_causal_convolution_keeps_its_own_padding_under_a_lora(merged):
    model = wan_vae()
    lora = lora_for(model, ["encoder.conv_in", "decoder.conv_out"])
    expected = run(with_lora(model, lora))
    fw.adapters(model).add(lora, strict=True)
    if merged:
        fw.adapters(model).merge()
    assert error(run(model), expected) < 1e-4


def test_a_patch_table_touches_only_its_layers_of_a_plain_model():
    model = small_net()
    before = dict(model.named_parameters())
    fw.adapters(model).add({"diffusion_model.3.weight": [(1.0, ("diff", (torch.ones(40, 128),)))]})
    assert [n for n, p in model.named_parameters() if p is not before[n]] == ["3.weight"]


def test_factors_of_any_type_are_never_written_to_or_given_gradients(pair):
    model, plain = pair
    lora = {k: v.half().requires_grad_() for k, v in lora_for(plain, ["0"], size=0.002).items()}
    before = copy.deepcopy(lora)
    fw.adapters(model).add(lora, 0.5)
    fw.quantize(model, "fp8_e4m3")
    delta = with_lora(plain.double(), lora, 0.5)[0].weight - plain[0].weight
    assert error(model[0].weight - model.state_dict()["0.weight"], delta) < 1e-2
    model(torch.randn(3, 96)).sum().backward()
    fw.adapters(model).merge()
    assert not model[0].weight.requires_grad
    assert same(lora, before)
    assert all(factor.grad is None for factor in lora.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_twenty_merges_into_sixteen_bits_leave_no_trace(dtype):
    model = small_net().to(dtype)
    before, stack = snapshot(model), fw.adapters(model)
    stack.add(lora_for(model, ["0", "3"]), name="a")
    for _ in range(20):
        stack.merge()
        assert not same(model.state_dict(), before)
        stack.unmerge()
    stack.remove("a")
    assert same(snapshot(model), before)


def test_the_cache_key_tells_modes_apart_and_merging_reports_progress(pair, file):
    model, plain = pair
    save_file(lora_for(plain, ["0", "3"]), file)
    stack, steps = fw.adapters(model), []
    stack.add(file)
    keys = [stack.cache_key()]
    stack.merge(progress=lambda *step: steps.append(step))
    keys.append(stack.cache_key())
    stack.merge("nearest")
    assert len({*keys, stack.cache_key()}) == 3
    assert steps == [(1, 2), (2, 2)]
    stack.unmerge()
    assert stack.cache_key() == keys[0]


def test_the_next_picture_reads_and_merges_nothing_again(pair, file):
    model, plain = pair
    save_file(lora_for(plain, ["0", "3"], rank=64), file)
    stack, x = fw.adapters(model), torch.randn(3, 96)
    stack.add(file, 0.5)
    stack.merge()
    expected, before, steps = model(x), bytes_read(), []
    stack.add(file, 0.5, progress=lambda *step: steps.append(step))
    assert not steps
    assert bytes_read() - before < file.stat().st_size / 2
    file.unlink()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("size", [1e-3, 1.0, 449.0, 60000.0])
def test_a_small_weight_scale_never_reaches_the_lora_at_any_row_count(size, file):
    codes = (torch.randn(36, 100) * 20).to(torch.float8_e4m3fn)
    save_file({"0.weight": codes, "0.scale_weight": torch.tensor(0.001)}, file)
    model = loaded(lambda: nn.Sequential(nn.Linear(100, 36, bias=False)), file)
    plain = nn.Sequential(nn.Linear(100, 36, bias=False)).double()
    plain[0].weight.data = codes.double() * 0.001
    lora = lora_for(plain, ["0"], rank=16, alpha=16)
    assert fw.adapters(model).add(lora).scales == [1]
    x = torch.randn(257, 100) * size
    expected = with_lora(plain, lora)(x.double())
    for rows in (1, 77, 257):
        assert error(model(x[:rows]), expected[:rows]) < 1e-3


@pytest.mark.parametrize("format", EIGHT_BIT)
def test_tiny_f16_inputs_do_not_underflow_under_row_scales(format):
    layer = nn.Sequential(nn.Linear(100, 100, bias=False))
    layer[0].weight.data *= torch.logspace(-1, 1, 100)[:, None]
    fw.quantize(layer, format, scale="row")
    x = (torch.randn(20, 100) / 1000).half()
    assert error(layer(x), x.double() @ layer[0].weight.dequantize().double().T) < 1e-3


def test_loading_without_a_mapping_reads_each_byte_once(file):
    def build():
        return nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)])

    save_file((plain := build()).state_dict(), file)
    fw.load(model := build(), file, mmap=False)  # so that nothing is left to import
    before = bytes_read()
    fw.load(model, file, mmap=False)
    assert bytes_read() - before == pytest.approx(file.stat().st_size, rel=0.05)
    file.write_bytes(b"")
    assert same(snapshot(model), snapshot(plain))


def test_a_path_that_is_used_again_streams_the_new_models_weights(file):
    def build():
        return nn.Sequential(*[nn.Linear(128, 128) for _ in range(24)])

    x, models = torch.randn(3, 128), []
    for plain in (build(), build()):
        fw.save(plain, file)
        models.append((model := loaded(build, file), plain))
        assert any(b.streams for b in fw.place(model, devices="cpu", ram="600KB").blocks)
        assert all(torch.equal(ours(x), theirs(x)) for ours, theirs in models)


def test_diffusers_adapter_calls_work_quietly_in_any_order_with_streaming(file, caplog):
    original = flux()
    fw.save(original, file)
    _, plain = quantized_pair(original, "fp8_e4m3")
    loras = {"first": lora_for(plain, [Q]), "second": lora_for(plain, [Q, "x_embedder"], rank=2)}
    expected = run(with_lora(with_lora(plain, loras["first"], 0.5), loras["second"], 2.0))

    def adapt(pipe):
        for name, lora in loras.items():
            pipe.load_lora_weights({f"transformer.{k}": v for k, v in lora.items()}, name)
        pipe.set_adapters(list(loras), [0.5, 2.0])

    def place(pipe):
        plan = fw.place(pipe, devices="cpu", ram="800KB", reserve=0)
        streamed.append(any(block.streams for block in plan.blocks))

    streamed, logger = [], logging.getLogger("diffusers")
    logger.addHandler(caplog.handler)
    try:
        for order in itertools.permutations([adapt, place, lambda p: fw.quantize(p, "fp8_e4m3")]):
            pipe = diffusers.FluxPipeline(*[None] * 6, loaded(flux, file))
            for call in order:
                call(pipe)
            assert error(run(pipe.transformer), expected) < 1e-3
            pipe.unload_lora_weights()
            assert error(run(pipe.transformer), run(plain)) < 1e-3
    finally:
        logger.removeHandler(caplog.handler)
    assert any(streamed)
    assert "missing" not in caplog.text.lower()


def test_unequal_devices_give_one_devices_output_with_adapters():
    model, plain = quantized_pair(flux(num_layers=3), "int8")
    lora = lora_for(plain, [Q, "single_transformer_blocks.1.proj_out"])
    fw.adapters(model).add(lora)
    expected = run(model)
    plan = fw.place(model, devices=["cpu:0", "cpu:1"], vram=["1G", "3G"])
    assert "cpu:1" in {block.device for block in plan.blocks}
    assert torch.equal(run(model), expected)
    assert error(expected, run(with_lora(plain, lora))) < 1e-3


def test_a_quantized_t5_and_its_pipeline_report_the_compute_type():
    pipe = diffusers.FluxPipeline(None, None, None, None, t5().bfloat16(), None, None)
    fw.quantize(pipe, "fp8_e4m3")
    for target in (pipe, pipe.text_encoder_2):
        assert (target.dtype, target.device) == (torch.bfloat16, torch.device("cpu"))


def test_guidance_is_bypassed_by_its_switch_in_bfls_models():
    model = nn.ModuleDict({"guidance_in": nn.Linear(4, 4)})
    model.params = SimpleNamespace(guidance_embed=True)
    with fw.bypass_guidance(model):
        with fw.bypass_guidance(model):
            pass
        assert not model.params.guidance_embed
    assert model.params.guidance_embed


def test_an_empty_model_comes_out_of_loading_without_dropout(file):
    plain = t5()
    fw.save(plain, file)
    model = loaded(lambda: type(plain)(plain.config), file)
    assert error(run(model), run(plain)) < 1e-5
    fw.load(model.train(), file)
    assert model.training


def test_room_for_other_models_moves_blocks_off_the_first_gpu(file, command):
    save_file({f"blocks.{i}.weight": torch.ones(128, 128) for i in range(24)}, file)

    def on_first(room):
        devices = ["--device", "cuda:0", "--device", "cuda:1", "--vram", "8M", "--ram", "1G"]
        plan = json.loads(command("plan", file, *devices, "--other-models", room, "--json").stdout)
        return sum(block["device"] == "cuda:0" for block in plan["blocks"] if block["splits"])

    assert on_first(0) == 12
    assert on_first(8 * 128 * 128 * 4) == (24 - 8) / 2
