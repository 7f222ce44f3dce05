"""diffusers' FLUX and Wan blocks through the fused kernels."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache
from diffusers.models.transformers import transformer_flux
from peft import LoraConfig
from torch.utils._pytree import tree_map

import flyweight as fw
from flyweight import _core, _fused
from support import error, lora_for, quantized_pair, with_lora
from tiny_models import flux, inputs, run, wan


@pytest.fixture
def fused_steps(monkeypatch):
    """Makes tiny blocks take the fused path, and lists its gated sums."""
    calls, add_gated = [], _core.add_gated
    monkeypatch.setattr(_fused, "_LEAST_VALUES", 0)
    for build in (flux, wan):  # the trial of each class is not to be counted
        run(quantized_pair(build(), "int8")[0])
    monkeypatch.setattr(_core, "add_gated", lambda *parts: calls.append(add_gated(*parts)))
    return calls


def unsettled(model):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10 if parameter.dim() == 1 else 0
    return model


@pytest.mark.parametrize(("build", "sums"), [(flux, 12), (wan, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fused_blocks_match_float64(fused_steps, device, build, sums, dtype):
    model, plain = quantized_pair(unsettled(build()), "int8")
    names = [name for name, part in model.named_modules() if name.endswith(("to_q", "net.2"))]
    fw.adapters(model).add(lora := lora_for(model, names))
    plain = with_lora(plain, lora)
    exact = run(copy.deepcopy(plain).double())
    own_error = error(run(plain.to(dtype)), exact)

    arguments = {name: t.to(device) for name, t in inputs(model.to(dtype)).items()}
    before = copy.deepcopy(arguments)
    with torch.no_grad():
        output = model.to(device)(**arguments)[0]
    assert len(fused_steps) == sums
    assert error(output.cpu(), exact) < max(1e-3, 1.2 * own_error)
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


class Halving(transformer_flux.FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return super().__call__(attn, hidden_states / 2, *args, **kwargs)


CHANGES = {
    "a hook on a norm": lambda b: b.norm2.register_forward_hook(lambda _, __, y: y * 2),
    "a hook before attention": lambda b: b.attn.norm_q.register_forward_pre_hook(
        lambda _, x: -x[0]
    ),
    "a hook on a linear layer": lambda b: b.attn.to_k.register_forward_hook(lambda _, __, y: -y),
    "a processor": lambda b: b.attn.set_processor(Halving()),
    "another activation": lambda b: setattr(b.ff.net[0], "approximate", "none"),
    "another epsilon": lambda b: setattr(b.norm2, "eps", 10.0),
    "a norm with weights": lambda b: setattr(b, "norm2", unsettled(torch.nn.LayerNorm(64))),
    "another layer": lambda b: b.ff.net.append(torch.nn.Tanh()),
    "one more linear layer": lambda b: b.ff.net.append(torch.nn.Linear(64, 64)),
    "a patched forward": lambda b: setattr(b.ff, "forward", lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_users_do_to_a_block_takes_effect(fused_steps, change):
    model, plain = quantized_pair(flux(), "int8")
    for each in (model, plain):
        torch.manual_seed(1)
        CHANGES[change](each.transformer_blocks[0])
    assert error(run(model), run(plain)) < 2e-4
    stays_fused = change in ("a hook on a linear layer", "another epsilon")
    assert len(fused_steps) == (12 if stays_fused else 4)


def test_peft_and_diffusers_hooks_keep_the_fused_path(fused_steps):
    model, plain = quantized_pair(flux(), "int8")
    for each in (model, plain):
        torch.manual_seed(1)
        each.add_adapter(LoraConfig(target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
        apply_first_block_cache(each, FirstBlockCacheConfig(threshold=0))
    with model.cache_context("a"), plain.cache_context("a"):
        assert error(run(model), run(plain)) < 1e-3
    assert len(fused_steps) == 12


def test_a_diffusers_that_computes_otherwise_is_left_alone(fused_steps, monkeypatch):
    turn = transformer_flux.apply_rotary_emb
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda *a, **k: 2 * turn(*a, **k))
    monkeypatch.setattr(_fused, "_tried_build", _fused._tried_build.__wrapped__)
    model, plain = quantized_pair(flux(), "int8")
    state = torch.get_rng_state()
    assert error(run(model), run(plain)) < 1e-3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "method"),
    [("FluxAttnProcessor", "__call__"), ("FluxSingleTransformerBlock", "forward")],
)
def test_a_class_that_is_patched_later_takes_effect(fused_steps, monkeypatch, name, method):
    model, plain = quantized_pair(flux(), "int8")
    before, kind = run(model), getattr(transformer_flux, name)
    original = getattr(kind, method)

    def doubled(self, *args, **kwargs):
        return tree_map(lambda output: 2 * output, original(self, *args, **kwargs))

    monkeypatch.setattr(kind, method, doubled)
    assert error(run(model), run(plain)) < 1e-4 < error(run(model), before)


def test_a_shallow_copy_of_a_block_runs_its_own_parts(fused_steps):
    model, plain = quantized_pair(flux(), "int8")
    for each in (model, plain):
        block = each.transformer_blocks[0] = copy.copy(each.transformer_blocks[0])
        block._modules = block._modules | {"ff": block.ff_context}
    assert error(run(model), run(plain)) < 1e-4


def test_copies_run_their_own_weights_and_a_dropped_model_is_freed(fused_steps):
    model = quantized_pair(flux(), "int8")[0]
    expected = run(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    fw.adapters(model).add(lora_for(model, ["transformer_blocks.0.attn.to_v"], size=1))
    assert all(torch.equal(run(each), expected) for each in copies)
    assert len(fused_steps) == 36
    block = weakref.ref(copies[0].transformer_blocks[0])
    gc.disable()
    del copies
    gc.enable()
    assert block() is None


def test_training_and_unquantized_models_take_the_block_s_own_forward(fused_steps):
    model = quantized_pair(flux(), "int8")[0]
    model(**inputs(model))[0].sum().backward()
    fw.quantize(model, "bf16")
    run(model)
    assert not fused_steps


def test_repeated_blocks_compile_once(fused_steps, compilations):
    model = quantized_pair(flux(num_layers=0, num_single_layers=4), "int8")[0]
    expected = run(model)
    model.compile_repeated_blocks(backend=compilations, fullgraph=True)
    assert error(run(model), expected) < 1e-3
    assert len(compilations) <= 2  # the first block's input has other strides
