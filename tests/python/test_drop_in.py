"""What other people's code does to a model and its weights."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from torch import nn

import flyweight as fw
from _flyweight_start import require_torch_of_build
from support import (
    error,
    lora_for,
    quantized_pair,
    resident_bytes,
    same,
    small_net,
    snapshot,
    with_lora,
)
from tiny_models import clip, flux


@pytest.fixture
def x():
    return torch.randn(2, 20, 96)


def test_a_weight_reads_as_its_values(pair):
    ours, theirs = (model[0].weight for model in pair)
    assert isinstance(ours, nn.Parameter)
    assert (ours.dtype, ours.device, ours.shape) == (theirs.dtype, theirs.device, theirs.shape)
    for read in (
        lambda w: w.T,
        lambda w: w[3:5, 1],
        lambda w: w * 2,
        lambda w: w.data.double(),
        lambda w: w.chunk(2)[1],
        lambda w: torch.cat([w, w]),
        lambda w: w.view(-1).sum(),
        lambda w: w.clone().add_(1),
        lambda w: w.to(torch.int32),
    ):
        assert torch.equal(read(ours), read(theirs))
    assert ours.tolist() == theirs.tolist()
    assert "fp8_e4m3" in repr(ours)


def test_to_changes_the_compute_type_and_never_the_storage(pair, x):
    model, _ = pair
    before, stored_bytes = model[0].weight.clone(), model[0].weight.stored_bytes
    model(x)
    assert model.to(torch.bfloat16)(x.bfloat16()).dtype == model[0].weight.dtype == torch.bfloat16
    assert model.half().to("cpu").float()[0].weight.stored_bytes == stored_bytes
    assert torch.equal(model[0].weight, before)
    assert model.to("meta")[0].weight.is_meta


def test_multihead_attention_sees_quantized_weights_and_adapters():
    model, plain = quantized_pair(nn.MultiheadAttention(64, 4, batch_first=True).eval(), "int8")
    lora = lora_for(plain, ["out_proj"])
    fw.adapters(model).add(lora)
    x = torch.randn(2, 9, 64)
    with torch.no_grad():
        assert error(model(x, x, x)[0], with_lora(plain, lora)(x, x, x)[0]) < 1e-5


def test_state_dict_has_the_original_keys_and_true_values(pair):
    model, plain = pair
    assert list(model.state_dict()) == list(plain.state_dict())
    receiver = small_net()
    receiver.load_state_dict(model.state_dict())
    assert same(snapshot(receiver), snapshot(plain))


def test_load_state_dict_keeps_the_format_and_round_trips(pair):
    model, _ = pair
    before = snapshot(model)
    donor, donor_plain = quantized_pair(small_net(), "fp8_e4m3")
    model.load_state_dict(donor.state_dict())
    assert same(snapshot(model), snapshot(donor_plain))
    model.load_state_dict(before)
    assert error(model[0].weight, before["0.weight"]) < 1e-6
    assert model[0].weight.format == "fp8_e4m3"
    assert same(snapshot(donor), snapshot(donor_plain))


def test_load_state_dict_never_writes_to_the_mapped_file(pair, file):
    model, _ = pair
    fw.save(model, file)
    fw.load(model, file)
    on_disk = file.read_bytes()
    donor = small_net()
    model.load_state_dict(donor.state_dict())
    assert error(model[0].weight, donor[0].weight) < 0.03
    assert file.read_bytes() == on_disk


def through_torch_save(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: through_torch_save(m, weights_only=False),
    ],
)
@pytest.mark.parametrize("merged", [False, True])
def test_copies_are_independent_and_bring_their_adapters(pair, x, duplicate, merged, file):
    model, plain = pair
    fw.save(model, file)
    fw.load(model, file)
    fw.adapters(model).add(lora_for(plain, ["0", "3"]), name="style")
    if merged:
        fw.adapters(model).merge()
    output = model(x)
    twin = duplicate(model)
    assert torch.equal(twin(x), output)
    assert twin[0].weight.format == "fp8_e4m3"
    fw.adapters(twin).set_strength("style", 0)
    assert error(twin(x), plain(x)) < 1e-3
    fw.adapters(twin).remove("style")
    twin.load_state_dict(small_net().state_dict())
    assert torch.equal(model(x), output)


def test_a_state_dict_survives_torch_save_with_weights_only(pair):
    model, plain = pair
    assert same(through_torch_save(model.state_dict(), weights_only=True), plain.state_dict())


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w[0].zero_(),
        lambda w: w.data.T[1:].mul_(2),
        lambda w: w.view(-1).__setitem__(0, 1.0),
        lambda w: setattr(w, "data", w.data + 1),
        lambda w: nn.init.zeros_(w),
        lambda w: torch.add(w, 1, out=w),
        lambda w: nn.init.normal_(w[0]),
    ],
)
def test_a_write_that_would_be_lost_raises(pair, write):
    model, plain = pair
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"fw\.adapters"):
        write(model[0].weight)
    assert same(snapshot(model), snapshot(plain))


def test_a_write_to_a_wide_weight_takes_effect_and_a_write_to_its_copy_does_not(file):
    plain, model = small_net(), small_net()
    fw.save(plain, file)
    fw.load(model, file)
    for layer in (model[0], plain[0]):
        layer.weight.data += 1
        layer.weight.data[0] = 5
        layer.weight.detach().double().zero_()
    assert same(snapshot(model), snapshot(plain))


def test_gradients_reach_inputs_biases_and_their_own_gradients(pair):
    model, plain = pair
    lora = lora_for(plain, ["0"])
    fw.adapters(model).add(lora)
    results = []
    for net in (model, with_lora(plain, lora)):
        x = torch.linspace(-2, 2, 20 * 96).view(20, 96).sin().requires_grad_()
        (gradient,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        results.append((gradient, x.grad, net[0].bias.grad))
    assert all(error(ours, theirs) < 2e-3 for ours, theirs in zip(*results, strict=True))


def test_the_backward_pass_uses_the_strength_of_the_forward_pass(pair, x):
    model, plain = pair
    lora = lora_for(plain, ["0", "3"])
    fw.adapters(model).add(lora, name="a")
    loss = model(x.requires_grad_()).square().sum()
    fw.adapters(model).remove("a")
    assert (
        error(
            *(
                torch.autograd.grad(y, x)[0]
                for y in (loss, with_lora(plain, lora)(x).square().sum())
            )
        )
        < 2e-3
    )


def test_a_weight_that_asks_for_gradients_gets_them(pair, x):
    for model in pair:
        model.requires_grad_()(x).square().sum().backward()
    assert error(*(model[0].weight.grad for model in pair)) < 1e-5


def test_autocast_sets_the_output_type(pair, x):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (model(x) for model in pair)
    assert ours.dtype == torch.bfloat16
    assert error(ours, theirs) < 1e-2


def test_hooks_keywords_and_exceptions_leave_the_model_intact(pair, x):
    model, _ = pair
    before = model(x)
    assert torch.equal(
        model[0](input=x), nn.functional.linear(x, weight=model[0].weight, bias=model[0].bias)
    )
    with model[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(x)
    with pytest.raises(RuntimeError, match=r"\[2, 95\].*\[128, 96\]"):
        model(torch.ones(2, 95))
    assert torch.equal(model(x), before)


def test_two_threads_can_share_a_model(pair):
    model, _ = pair
    batches = [torch.randn(tokens, 96) for tokens in (1, 300, 40, 7) * 10]
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(model, batches), map(model, batches)))


def test_adapters_change_under_torch_compile_without_recompiling(pair, x, compilations):
    model, plain = pair
    compiled = torch.compile(model, fullgraph=True, backend=compilations)
    stack = fw.adapters(compiled)
    first, second = lora_for(plain, ["0"]), lora_for(plain, ["0", "3"], rank=9)
    assert error(compiled(x), plain(x)) < 1e-3
    stack.add(first, name="first")
    assert error(compiled(x), with_lora(plain, first)(x)) < 1e-3
    stack.set_strength("first", -0.5)
    stack.add(second, name="second")
    assert error(compiled(x), with_lora(with_lora(plain, first, -0.5), second)(x)) < 1e-3
    stack.clear()
    assert error(compiled(x), plain(x)) < 1e-3
    assert len(compilations) == 1


def test_inductor_trains_through_it_and_to_works_afterwards(pair, x):
    model, plain = pair
    x.requires_grad_()
    gradients = [
        torch.autograd.grad(m(x).square().sum(), x)[0]
        for m in (torch.compile(model, fullgraph=True), plain)
    ]
    assert error(*gradients) < 2e-3
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_another_torch_is_refused_with_the_way_out():
    require_torch_of_build(".".join([*torch.__version__.split(".")[:2], "9+cpu"]))
    with pytest.raises(ImportError, match=r"built for torch 2\.\d\d.*2\.1\.0.*pip install"):
        require_torch_of_build("2.1.0")


def test_sharing_and_exporting_memory(pair):
    model, plain = pair
    assert same(snapshot(model.share_memory()), snapshot(plain))
    assert torch.equal(torch.from_dlpack(model[0].weight), plain[0].weight)
    assert torch.equal(
        through_torch_save(copy.deepcopy(model[0].weight.T), weights_only=True), plain[0].weight.T
    )


def test_a_vocabulary_can_grow():
    model, plain = quantized_pair(clip(), "int8")
    table = model.resize_token_embeddings(1104, mean_resizing=False).weight
    table.data[1103] = 1.0
    assert torch.equal(table[:1100], plain.get_input_embeddings().weight)
    assert table[1103].eq(1).all()


def test_other_libraries_offloading_and_casting_name_the_call_to_use():
    model = flux()
    fw.quantize(model, "int8")
    with pytest.raises(RuntimeError, match=r"fw\.quantize in place of layerwise casting"):
        copy.deepcopy(model).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    with pytest.raises(RuntimeError, match=r"fw\.place"):
        accelerate.cpu_offload(model, "cpu")


def test_a_convolution_saves_no_full_size_weight_for_the_backward_pass():
    layer = nn.Conv2d(1024, 1024, 3)
    fw.quantize(layer, "int8")
    x, outputs = torch.randn(1, 1024, 3, 3, requires_grad=True), []
    layer(x)
    before = resident_bytes()
    outputs += [layer(x) for _ in range(8)]
    assert resident_bytes() - before < 3 * layer.weight.numel() * 4
