"""What must hold on any device. Each test runs on the CPU, and on a GPU if there is one."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import flyweight as fw
import packed
from support import error, loaded, lora_for, quantized_pair, with_lora
from tiny_models import flux, inputs

FORMATS = ["fp8_e4m3", "fp8_e5m2", "int8"]
FAST_TOLERANCE = {"fp8_e4m3": 3.5e-2, "fp8_e5m2": 3.5e-2, "int8": 1.2e-2, "int8_convrot": 1.2e-2}

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@contextlib.contextmanager
def never_waiting_for(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def layers(count=1, width=1024):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@pytest.mark.parametrize("kind", packed.KINDS)
def test_every_layout_decodes_and_multiplies(device, kind, file):
    tensors = {"a.weight": (weight := packed.KINDS[kind]((48, 1024)))}
    model = packed.tree(tensors)
    fw.load(model, packed.write(file, tensors), device=device)
    assert error(model.a.weight.dequantize().cpu(), weight.values) < 1e-6
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 4e-3)):
        x = torch.randn(20, 1024).to(dtype)
        output = nn.functional.linear(x.to(device), model.a.weight)
        assert error(output.cpu(), x.double() @ weight.values.double().T) < tolerance


@pytest.mark.parametrize("format", FAST_TOLERANCE)
def test_fast_products_keep_live_loras_and_never_wait(device, format):
    model = layers().to(device)
    report = fw.quantize(model, format, matmul="fast")
    exact = layers().double()
    exact.load_state_dict({name: t.cpu().double() for name, t in model.state_dict().items()})
    loras = [lora_for(model, ["0"], size=0.03) for _ in range(2)]
    for name, lora in zip("ab", loras, strict=True):
        fw.adapters(model).add(lora, strength=0.8, name=name)
        exact = with_lora(exact, lora, 0.8)
    assert fw.storage(model).paths == report.paths

    x = torch.randn(2, 70, 1024)
    there = x.to(device)
    model(there)
    with never_waiting_for(device):
        output = model(there)
    # The path that is reported is the one that runs.
    least, most = (
        (1e-3, FAST_TOLERANCE[format]) if report.paths["0.weight"] == "8-bit" else (0, 1e-3)
    )
    assert least < error(output.cpu(), exact(x.double())) < most


def test_a_file_can_ask_for_precise_products(device, file):
    tensors = {f"{i}.weight": packed.KINDS["int8_rows"]((512, 512)) for i in range(2)}
    tensors["0.weight"].parts["comfy_quant"] = packed.marker(
        format="int8_tensorwise", full_precision_matrix_mult=True
    )
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(2)))
    paths = fw.load(model, packed.write(file, tensors), device=device, matmul="fast").paths
    assert "its file asks for full-precision products" in paths["0.weight"]
    assert "its file" not in paths["1.weight"]
    x = torch.randn(64, 512)
    assert error(model[0](x.to(device)).cpu(), x @ tensors["0.weight"].values.T) < 1e-3


def test_the_choice_of_product_stays_until_it_is_changed(device, file):
    def is_asked(model):
        (path,) = fw.storage(model).paths.values()
        return path == "8-bit" or "faster" in path

    model = layers().to(device)
    fw.quantize(model, "int8")
    assert not is_asked(model)
    fw.save(model, file)
    stack = fw.adapters(model)
    stack.add(lora_for(model, ["0"]), name="a")
    fw.quantize(model, "int8", matmul="fast")
    for change in (
        stack.merge,
        lambda: fw.load(model, file),
        lambda: stack.remove("a"),
        model.half,
    ):
        change()
        assert is_asked(model) and is_asked(copy.deepcopy(model))
    fw.load(model, file, matmul="precise")
    assert not is_asked(model)
    with pytest.raises(ValueError, match="precise or fast"):
        fw.quantize(model, "int8", matmul="quick")


def test_widths_that_tensor_cores_refuse_take_the_default_path(device):
    model, plain = quantized_pair(layers(width=100), "int8", matmul="fast")
    assert fw.storage(model.to(device)).paths["0.weight"] != "8-bit"
    x = torch.randn(257, 100)
    assert error(model(x.to(device)).cpu(), plain.double()(x.double())) < 1e-3


@pytest.mark.parametrize("format", [*FORMATS, "int8_convrot", "bf16"])
def test_merging_gives_the_bytes_of_the_cpu(device, format):
    model = layers()
    fw.quantize(model, format)
    moved, lora = copy.deepcopy(model).to(device), lora_for(model, ["0"], size=0.02)
    for each in (model, moved):
        fw.adapters(each).add(lora)
        assert fw.adapters(each).merge().kept == pytest.approx(1, abs=0.1)
    assert torch.equal(moved[0].weight.dequantize().cpu(), model[0].weight.dequantize())


@pytest.mark.parametrize("matmul", ["precise", "fast"])
@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("ram", ["8M", "64M"], ids=["from the file", "from the host"])
def test_streaming_gives_the_resident_bits_and_never_waits(device, matmul, merged, ram, file):
    source = layers(48)
    fw.quantize(source, "int8")
    fw.save(source, file)
    lora = lora_for(source, map(str, range(48)), rank=1, size=0.03)
    x = torch.randn(140, 1024, device=device)
    outputs = []
    for streams in (False, True):
        with fw.empty():
            model = layers(48)
        fw.load(model, file, matmul=matmul, device=None if streams else device)
        fw.adapters(model).add(lora)
        if merged:
            fw.adapters(model).merge()
        if streams:
            budget = {"ram": "6M"} if device == "cpu" else {"vram": "7M", "ram": ram}
            plan = fw.place(model, devices=device, reserve=0, **budget)
            assert sum(block.streams for block in plan.blocks) > 20
        model(x)
        with never_waiting_for(device):
            outputs += [model(x) for _ in range(3)]
        fw.drain(model)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_model_split_with_the_cpu_gives_the_same(device, file):
    fw.save(quantized_pair(flux(), "fp8_e4m3")[0], file)
    whole, split = loaded(flux, file), loaded(flux, file)
    for model in (whole, split):
        torch.manual_seed(1)
        fw.adapters(model).add(lora_for(model, ["single_transformer_blocks.1.proj_out"]))
    plan = fw.place(split, devices=[f"{device}:0", "cpu:1"], vram=["1G", "1G"])
    assert len({block.device for block in plan.blocks}) == 2
    arguments = {name: value.to(device) for name, value in inputs(whole).items()}
    assert error(split(**arguments)[0].cpu(), whole(**inputs(whole))[0]) < 2e-3
