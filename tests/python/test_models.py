"""Real architectures, from quantizing to reloading, against plain PyTorch on the same values."""

import copy

import pytest
import torch

import flyweight as fw
from support import EIGHT_BIT, error, quantized_pair
from tiny_models import BUILDERS, flux, gpt2, inputs, run, t5, wan

each_model = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


@each_model
@pytest.mark.parametrize("format", [*EIGHT_BIT, "bf16", "f16"])
def test_matches_the_model_with_dequantized_weights(build, format):
    model, plain = quantized_pair(build(), format)
    assert error(run(model), run(plain)) < 1e-3


@each_model
def test_bf16_compute_is_as_close_to_f32_as_pytorchs(build):
    model, plain = quantized_pair(build(), "fp8_e4m3")
    exact = run(plain)
    output = run(model.to(torch.bfloat16))
    assert model.dtype == output.dtype == torch.bfloat16
    assert error(output, exact) < 1.25 * error(run(plain.to(torch.bfloat16)), exact)


@each_model
def test_saves_and_loads_into_an_empty_model(build, file):
    model = build()
    report = fw.quantize(model, "int8")
    fw.save(model, file)
    with fw.empty():
        loaded = build()
    assert fw.load(loaded, file).converted == report.converted
    assert torch.equal(run(loaded), run(model))


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_loads_the_librarys_own_shards_as_the_library_does(build, dtype, tmp_path):
    original = build()
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    with fw.empty():
        model = build()
    fw.load(model, tmp_path, dtype=dtype)
    theirs = type(original).from_pretrained(tmp_path, torch_dtype=dtype)
    assert model.dtype == theirs.dtype == dtype
    exact = run(original)
    assert error(run(model), exact) <= 1.25 * error(run(theirs), exact) + 1e-6


@each_model
def test_save_pretrained_writes_true_values(build, tmp_path):
    model, plain = quantized_pair(build(), "fp8_e4m3")
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path)), run(plain))


@pytest.mark.parametrize("name", ["flux", "wan", "unet", "t5", "clip", "gpt2"])
def test_compiles_as_one_graph(name, file, compilations):
    model = BUILDERS[name]()
    fw.quantize(model, "fp8_e4m3")
    fw.save(model, file)
    fw.load(model, file)
    assert error(run(torch.compile(model, fullgraph=True, backend=compilations)), run(model)) < 1e-3


@each_model
def test_runs_in_inference_mode(build):
    with torch.inference_mode():
        model, plain = quantized_pair(build(), "int8")
        assert error(run(model), run(plain)) < 1e-3


def test_gpt2s_conv1d_and_tied_head_are_converted_once():
    model = gpt2()
    report = fw.quantize(model, "int8")
    assert report.converted["transformer.h.0.attn.c_attn.weight"] == "int8"
    assert report.coverage > 0.97
    assert model.lm_head.weight is model.transformer.wte.weight


def test_what_a_model_keeps_in_f32_stays_precise(file):
    model = wan()
    table = model.blocks[0].scale_shift_table.clone()
    report = fw.quantize(model, "fp8_e4m3")
    assert (
        report.kept["condition_embedder.time_embedder.linear_1.weight"]
        == "the model keeps it in f32"
    )
    fw.save(model, file)
    fw.load(model, file, dtype=torch.bfloat16)
    assert torch.equal(model.blocks[0].scale_shift_table, table)


def test_t5_runs_with_an_fp8_output_layer_whose_dtype_it_reads():
    model = t5()
    for module in model.modules():
        module._keep_in_fp32_modules = ["nothing"]
    model, plain = quantized_pair(model, "fp8_e4m3")
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.format == "fp8_e4m3"
    assert error(run(model), run(plain)) < 1e-3


class TestBypassGuidance:
    @staticmethod
    def without_embedder(model):
        other = flux(guidance_embeds=False)
        other.load_state_dict(model.state_dict(), strict=False)
        return other

    def test_equals_the_model_without_a_guidance_embedder(self):
        model = flux()
        before, keys = run(model), list(model.state_dict())
        expected = run(self.without_embedder(model))
        with fw.bypass_guidance(model):
            assert torch.equal(run(model), expected)
            assert torch.equal(run(model, guidance=None), expected)
            assert list(model.state_dict()) == keys
        assert error(run(model, guidance=torch.zeros(2)), expected) > 0.01
        assert torch.equal(run(model), before)

    def test_nests_and_survives_exceptions(self):
        model = flux()
        before = run(model)
        with pytest.raises(ZeroDivisionError), fw.bypass_guidance(model):
            bypassed = run(model)
            with fw.bypass_guidance(model):
                pass
            assert torch.equal(run(model), bypassed)
            raise ZeroDivisionError
        assert torch.equal(run(model), before)

    def test_is_harmless_without_guidance(self):
        for model in (flux(guidance_embeds=False), wan()):
            before = run(model)
            with fw.bypass_guidance(model):
                assert torch.equal(run(model), before)

    def test_reaches_a_model_that_is_already_compiled(self, compilations):
        model = flux()
        compiled = torch.compile(model, backend=compilations)
        run(compiled)
        with fw.bypass_guidance(compiled):
            assert error(run(compiled), run(self.without_embedder(model))) < 1e-5

    def test_trains_a_peft_lora_over_a_quantized_base(self):
        from peft import LoraConfig

        model, plain = quantized_pair(flux(), "fp8_e4m3")
        gradients = []
        for base in (model, plain):
            torch.manual_seed(2)
            base.add_adapter(
                LoraConfig(
                    r=4, target_modules=["to_q", "proj_mlp", "x_embedder"], init_lora_weights=False
                )
            )
            with fw.bypass_guidance(base):
                base(**inputs(base))[0].square().mean().backward()
            gradients.append(
                torch.cat([p.grad.flatten() for p in base.parameters() if p.requires_grad])
            )
        assert error(*gradients) < 2e-3
        assert torch.equal(run(copy.deepcopy(model)), run(model))
