"""P3 and P4: one linear layer, with weights that are not in cache."""

import copy
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import flyweight as fw
from ggml_peer import FORMATS, GgmlLinear
from harness import Row, fastest_type, race, relative_error

_BEYOND_CACHE_BYTES = 128 * 2**20


def _in_turn(layer: nn.Module, x: Tensor, copies: int) -> Callable[[], Tensor]:
    layers = itertools.cycle([copy.deepcopy(layer) for _ in range(copies)])
    return lambda: next(layers)(x)


def _compare(
    target: str, shape: tuple[int, int, int], peers: list[str], required: str
) -> Iterator[Row]:
    tokens, inputs, outputs = shape
    layer, x = nn.Linear(inputs, outputs, bias=False), torch.randn(tokens, inputs)
    nn.init.normal_(layer.weight, std=0.02)
    copies = 1 + _BEYOND_CACHE_BYTES // layer.weight.numel()
    contenders: dict[str, Callable[[], Tensor]] = {}
    for format in ("fp8_e4m3", "int8"):
        fw.quantize(ours := copy.deepcopy(layer), format)
        contenders[format] = _in_turn(ours, x.to(fastest_type()), copies)
    for peer in peers:
        library, format = peer.split()
        if library == "ggml":
            contenders[peer] = GgmlLinear(layer.weight, x, format, copies)
        else:
            dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[format]
            contenders[peer] = _in_turn(copy.deepcopy(layer).to(dtype), x.to(dtype), copies)
    seconds = race(contenders)
    best = min(peers, key=seconds.__getitem__)
    exact = x[:16].double() @ layer.weight.double().T
    errors = {name: relative_error(work()[:16], exact) for name, work in contenders.items()}
    for format in ("fp8_e4m3", "int8"):
        yield Row(
            target,
            f"{tokens} × {inputs} × {outputs}, {format}",
            seconds[format],
            best,
            seconds[best],
            required,
            error=errors[format],
            peer_error=errors[best],
        )


def many_rows(full: bool) -> Iterator[Row]:
    pytorch = ["PyTorch f32", "PyTorch bf16"]
    for shape in [(17, 4096, 4096), (77, 4096, 10240)]:
        yield from _compare("P3", shape, pytorch, "1.2×")
    for shape in [
        (256, 3072, 3072),
        (1024, 3072, 12288),
        *[(4608, 15360, 3072), (5000, 1536, 8960)] * full,
    ]:
        yield from _compare("P3", shape, pytorch + [f"ggml {name}" for name in FORMATS], "1.4×")


def few_rows(full: bool) -> Iterator[Row]:
    for shape in [(1, 3072, 18432), (4, 4096, 4096), *[(8, 5120, 5120)] * full, (16, 4096, 4096)]:
        yield from _compare("P4", shape, ["ggml Q8_0"], "1×")
