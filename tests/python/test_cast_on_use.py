"""Layers built under `fw.empty` and filled by `fw.load` follow their input's type and device."""

import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import flyweight as fw
from support import error, peak_growth_bytes, same, small_net, snapshot


class Gate(nn.Module):
    """A layer that Flyweight has never heard of."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 8))

    def forward(self, x, *, gain=1.0):
        return gain * torch.einsum("...i,oi->...o", x, self.weight)


LAYERS = {
    "Linear": (lambda: nn.Linear(8, 6), (3, 8)),
    "Conv1d": (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9)),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
    "Conv3d": (lambda: nn.Conv3d(4, 6, 3, bias=False), (1, 4, 5, 5, 5)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 6, 3), (2, 4, 9)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (1, 4, 3, 3, 3)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5, 5)),
    "LayerNorm": (lambda: nn.LayerNorm(8), (3, 8)),
    "RMSNorm": (lambda: nn.RMSNorm(8, eps=1e-6), (3, 8)),
    "Conv1D": (lambda: Conv1D(6, 8), (2, 3, 8)),
}
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-6,
    torch.float16: 2e-3,
    torch.bfloat16: 1.5e-2,
}


def loaded_pair(build, stored_type, file, **options):
    """A layer loaded from a file in which every tensor has `stored_type`, and its float64 twin."""
    plain = build().double()
    tensors = {
        name: torch.randn(value.shape).to(stored_type) for name, value in plain.state_dict().items()
    }
    save_file(tensors, file)
    plain.load_state_dict({name: value.double() for name, value in tensors.items()})
    with fw.empty():
        layer = build()
    fw.load(layer, file, **options)
    return layer, plain


@pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("stored_type", [torch.float8_e4m3fn, torch.float16, torch.float32])
def test_follows_the_input_and_leaves_storage_alone(build, shape, stored_type, file):
    layer, plain = loaded_pair(build, stored_type, file)
    before, stored_bytes = snapshot(layer), layer.weight.stored_bytes
    for dtype, tolerance in TOLERANCES.items():
        x = torch.randn(shape).to(dtype)
        assert layer(x).dtype == dtype
        assert error(layer(x), plain(x.double())) < tolerance
    elsewhere = layer(torch.empty(shape, device="meta"))
    assert elsewhere.is_meta
    assert elsewhere.shape == plain(x.double()).shape
    assert same(snapshot(layer), before)
    assert layer.weight.stored_bytes == stored_bytes == layer.weight.numel() * stored_type.itemsize


@pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)
def test_gradients_reach_the_input(build, shape, file):
    layer, plain = loaded_pair(build, torch.float8_e5m2, file)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    ours, theirs = (torch.autograd.grad(m(x).sin().sum(), x)[0] for m in (layer, plain))
    assert error(ours, theirs) < 1e-12


def test_embeddings_take_integer_ids_and_give_the_compute_type(file):
    layer, plain = loaded_pair(
        lambda: nn.Embedding(50, 8, padding_idx=0), torch.float8_e4m3fn, file, dtype=torch.bfloat16
    )
    for ids in (
        torch.tensor([[49, 0, 7]]),
        torch.tensor(3, dtype=torch.int32),
        torch.zeros(0, dtype=torch.long),
    ):
        assert torch.equal(layer(ids), plain(ids).bfloat16())
    for wrong in (50, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            layer(torch.tensor([wrong]))


def test_any_module_with_a_weight_computes_from_fp8(file):
    layer, plain = loaded_pair(Gate, torch.float8_e4m3fn, file, dtype=torch.float64)
    x = torch.randn(3, 8).double()
    assert torch.equal(layer(x, gain=2.0), plain(x, gain=2.0))
    assert layer.weight.stored_bytes == 48


def test_norms_without_weights_and_batch_norms_load(file):
    def build():
        return nn.Sequential(nn.LayerNorm(4, elementwise_affine=False), nn.BatchNorm1d(4)).eval()

    plain = build()
    plain[1].running_mean.normal_()
    save_file(plain.state_dict(), file)
    with fw.empty():
        model = build()
    fw.load(model, file, dtype=torch.bfloat16)
    x = torch.randn(3, 4).bfloat16()
    assert torch.equal(model(x), plain.bfloat16()(x))


@pytest.mark.parametrize(
    ("choice", "stored"), [(False, []), ([nn.LayerNorm], [1]), ("3.", [3]), (True, [0, 1, 3])]
)
def test_can_be_switched_by_class_and_by_layer(choice, stored, file):
    model, plain = loaded_pair(small_net, torch.float16, file, cast_on_use=choice)
    assert [i for i in (0, 1, 3) if isinstance(model[i].weight, fw.StoredTensor)] == stored
    assert [i for i in (0, 1, 3) if not model[i].weight.requires_grad] == stored
    x = torch.randn(2, 96)
    assert error(model(x), plain(x.double())) < 1e-5


def test_a_convolution_of_another_dimension_count_is_refused(file):
    save_file(nn.Conv2d(4, 6, 3).state_dict(), file)
    with pytest.raises(
        ValueError, match=r"\[6, 4, 3, 3\] in the file and \[6, 4, 3, 3, 3\] in the model"
    ):
        fw.load(nn.Conv3d(4, 6, 3), file)


class TestEmpty:
    def test_takes_no_weight_memory_and_keeps_types_and_buffers(self):
        built = []

        def build():
            with fw.empty():
                built.extend([nn.Linear(20000, 20000), nn.BatchNorm1d(4)])

        assert peak_growth_bytes(build) < 20e6
        assert type(built[0]) is nn.Linear
        assert built[0].weight.is_meta
        assert torch.equal(built[1].running_var, torch.ones(4))

    def test_is_undone_by_an_exception(self):
        with pytest.raises(ZeroDivisionError), fw.empty():
            raise ZeroDivisionError
        assert not nn.Linear(2, 2).weight.is_meta

    def test_leaves_other_threads_alone(self):
        built = []
        with fw.empty():
            thread = threading.Thread(target=lambda: built.append(nn.Linear(2, 2)))
            thread.start()
            thread.join()
        assert not built[0].weight.is_meta

    def test_keeps_ties(self):
        shared = nn.Parameter(torch.ones(3))
        with fw.empty():
            model = nn.Module()
            model.a, model.b = shared, shared
        assert model.a is model.b

    def test_a_quantized_model_that_was_never_loaded_refuses_to_run_or_save(self, file):
        with fw.empty():
            layer = nn.Linear(8, 8, bias=False)
        fw.quantize(layer, "int8")
        with pytest.raises(RuntimeError, match="Load the model"):
            layer(torch.ones(8))
        with pytest.raises(ValueError, match="Load the model"):
            fw.save(layer, file)
        assert not list(file.parent.iterdir())
