"""P3, P4 and each weight format: one linear layer, with weights that are not in cache."""

import copy
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import flyweight as fw
import ggml_peer
from gguf_file import write_gguf
from harness import NO_SLOWER, Case, Contender, Row, compare, fastest_type, of_model

Shape = tuple[int, int, int]  # tokens, inputs, outputs

_BEYOND_CACHE_BYTES = 128 * 2**20
_PYTORCH = ["PyTorch f32", "PyTorch bf16"]
_GGML = ["ggml Q8_0", "ggml F16", "ggml BF16"]
_BLOCKS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def _copies(stored_bytes: int) -> int:
    return 1 if stored_bytes < 2**20 else 1 + _BEYOND_CACHE_BYTES // stored_bytes


def _in_turn(layer: nn.Module, x: Tensor) -> Contender:
    count = _copies(fw.storage(layer).stored_bytes)
    layers = itertools.cycle([copy.deepcopy(layer) for _ in range(count)])
    return of_model(layer, lambda: next(layers)(x))


def _from_gguf(rows: Tensor, format: str, layer: nn.Module) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(Path(folder) / "layer.gguf", [("weight", rows, format)])
        fw.load(layer, path, mmap=False)


def _compare(
    shape: Shape,
    formats: list[str],
    peers: list[str],
    required: str,
    dtype: torch.dtype | None = None,
) -> list[Row]:
    tokens, inputs, outputs = shape
    layer, x = nn.Linear(inputs, outputs, bias=False), torch.randn(tokens, inputs)
    nn.init.normal_(layer.weight, std=0.02)
    rows = {p[5:]: ggml_peer.quantized(layer.weight, p[5:]) for p in peers if p.startswith("ggml")}
    ours, theirs = {}, {}
    for format in formats:
        own = copy.deepcopy(layer)
        if format in _BLOCKS:
            _from_gguf(rows[format], format, own)
        else:
            matmul: Any = "fast" if format.endswith(", fast") else "precise"
            fw.quantize(own, format.removesuffix(", fast"), matmul=matmul)
        name = f"{tokens} × {inputs} × {outputs}, {format}"
        ours[name + (", f32 input" if dtype else "")] = _in_turn(own, x.to(dtype or fastest_type()))
    for peer in peers:
        library, format = peer.split()
        if library == "ggml":
            size = rows[format].nbytes
            theirs[peer] = Contender(
                ggml_peer.GgmlLinear(rows[format], x, format, _copies(size)), size
            )
        else:
            own_type = {"f32": torch.float32, "bf16": torch.bfloat16}[format]
            theirs[peer] = _in_turn(copy.deepcopy(layer).to(own_type), x.to(own_type))
    return compare(ours, theirs, x[:16].double() @ layer.weight.double().T, required)


def _block_format(format: str) -> Iterator[Row]:
    for shape in ((1, 3072, 9216), (512, 3072, 3072)):
        yield from _compare(shape, [format], [f"ggml {format}"], "")


def _on_one_thread(shape: Shape) -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _compare(shape, ["int8"], _PYTORCH, "1.4×")
    finally:
        torch.set_num_threads(threads)


def _case(target: str, shape: Shape, peers: list[str], required: str, full: bool = False) -> Case:
    measure = partial(_compare, shape, ["fp8_e4m3", "int8"], peers, required)
    return Case(target, " × ".join(map(str, shape)), measure, full)


_OTHERS = ["fp8_e5m2", "int8_convrot", "int8, fast", "int8_convrot, fast"]

CASES = [
    _case("P3", (17, 4096, 4096), _PYTORCH, "1.2×"),
    _case("P3", (77, 4096, 10240), _PYTORCH, "1.2×"),
    _case("P3", (256, 3072, 3072), _PYTORCH + _GGML, "1.4×"),
    _case("P3", (257, 1280, 5120), _PYTORCH + _GGML, "1.4×"),
    _case("P3", (1024, 3072, 12288), _PYTORCH + _GGML, "1.4×"),
    _case("P3", (4608, 15360, 3072), _PYTORCH + _GGML, "1.4×", full=True),
    _case("P3", (5000, 1536, 8960), _PYTORCH + _GGML, "1.4×", full=True),
    Case("P3", "one thread", partial(_on_one_thread, (600, 5120, 5120))),
    _case("P4", (1, 3072, 18432), ["ggml Q8_0"], "1×"),
    _case("P4", (4, 4096, 4096), ["ggml Q8_0"], "1×"),
    _case("P4", (8, 5120, 5120), ["ggml Q8_0"], "1×", full=True),
    _case("P4", (16, 4096, 4096), ["ggml Q8_0"], "1×"),
    *(Case("F", format, partial(_block_format, format)) for format in _BLOCKS),
    Case("F", "8-bit formats", partial(_compare, (512, 3072, 3072), _OTHERS, _PYTORCH, NO_SLOWER)),
    Case(
        "F",
        "16-bit formats",
        partial(
            _compare, (512, 3072, 3072), ["bf16", "f16"], _PYTORCH[:1], NO_SLOWER, torch.float32
        ),
    ),
    Case("F", "a tiny layer", partial(_compare, (4, 32, 32), ["int8"], _PYTORCH, "+20 µs")),
]
