"""Finding blocks, and splitting them over devices."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import flyweight as fw
from flyweight import _boundaries
from support import loaded
from tiny_models import BUILDERS, flux, inputs, run


def test_blocks_are_found_or_named():
    def blocks(**options):
        return [b.name for b in fw.place(flux(), devices="cpu", **options).blocks if b.splits]

    singles = ["single_transformer_blocks.0", "single_transformer_blocks.1"]
    assert blocks() == ["transformer_blocks.0", *singles]
    assert blocks(blocks="single_transformer_blocks") == singles
    assert blocks(blocks=[type(flux().transformer_blocks[0]), "proj_out"]) == [
        "transformer_blocks.0",
        "proj_out",
    ]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_split_model_gives_the_same_outputs_and_gradients(name):
    whole = BUILDERS[name]()
    split = copy.deepcopy(whole)
    plan = fw.place(split, devices=["cpu:0", "cpu:1"], vram=["1G", "3G"])
    assert "cpu:1" in {block.device for block in plan.blocks}
    assert torch.equal(run(copy.deepcopy(split)), run(whole))
    for model in (whole, split):
        model(**inputs(model))[0].square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (split, whole)))


def test_to_keeps_blocks_and_pinned_tensors_where_they_are(file):
    fw.save(BUILDERS["wan"](), file)
    model = loaded(BUILDERS["wan"], file)
    plan = fw.place(
        model,
        devices=["cpu:0", "cpu:1"],
        pin={"scale_shift_table": "cpu", "proj_out.weight": "cpu"},
    )
    assert not any(block.streams for block in plan.blocks)
    assert nn.Module.to(model, "meta", torch.bfloat16) is model
    for name, parameter in model.named_parameters():
        stays = name.startswith(("blocks.", "scale_shift_table", "proj_out.weight"))
        assert (parameter.dtype, parameter.is_meta) == (torch.bfloat16, not stays), name


def test_anything_crosses_and_only_at_the_boundaries():
    @dataclass(frozen=True)
    class State:
        hidden: torch.Tensor

    class Block(nn.Module):
        def forward(self, state, rotary, *, options):
            options["calls"].append(state.hidden.device.index)
            return State(state.hidden + rotary[0] + rotary[1] + options["shift"])

    class Net(nn.Sequential):
        def forward(self, x, rotary, options):
            state = State(x)
            for block in self:
                state = block(state, rotary, options=options)
            return {"result": [state.hidden + x]}

    crossings = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.to and result.device != args[0].device:
                crossings.append(result.device.index)
            return result

    net, devices = (
        Net(*[Block() for _ in range(6)]),
        [torch.device("meta", i) for i in range(3)],
    )
    _boundaries.add_boundaries(
        net, {block: devices[i // 2] for i, block in enumerate(net)}, [], devices[0]
    )
    with FakeTensorMode():
        x, *rotary, shift = (torch.empty(3, device=devices[0]) for _ in range(4))
        with Counting():
            result = net(x, tuple(rotary), options := {"shift": shift, "calls": []})
    assert result["result"][0].device == devices[0]
    assert options["calls"] == [0, 0, 1, 1, 2, 2]
    assert crossings == [1] * 4 + [2] * 4 + [0]
