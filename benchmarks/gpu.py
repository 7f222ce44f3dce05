"""P11, P12 and each kernel's bandwidth on a GPU, beside their peers, on random weights."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import gguf
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

import flyweight as fw
from flyweight import _core
from gguf_file import write_gguf
from harness import Case, Result, Row, Work, race, relative_error
from processes import EXECUTABLE, run, scratch_folder
from random_models import flux_parts, flux_step, flux_transformer, random_lora, save_pipeline
from table import parser_for, run_cases

_NATIVE_STEPS = 10
_REPEATS = 20  # of a kernel, so that waiting for the device is a small part of the time


@dataclass(frozen=True)
class Setting:
    device: str
    pixels: int
    sizes: dict[str, int]
    tokens: int


_REAL = Setting("cuda", 1024, {}, 4608)
_REHEARSAL = Setting(
    "cpu", 64, {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4}, 64
)


class Bench:
    def __init__(self, setting: Setting, folder: Path) -> None:
        self.setting, self.device, self.folder = setting, setting.device, folder
        self.lora = folder / "lora.safetensors"

    @functools.cached_property
    def pipeline(self) -> Path:
        parts = flux_parts("fp8_e4m3", t5_layers=1, **self.setting.sizes)
        save_file(random_lora(parts["transformer"], prefix="transformer_blocks"), self.lora)
        return save_pipeline(parts, self.folder / "model")

    def ours(self, matmul: Any, **options: Any) -> Any:
        with fw.empty():
            model = diffusers.FluxTransformer2DModel(guidance_embeds=True, **self.setting.sizes)
        fw.load(
            model, self.pipeline / "transformer", dtype=torch.bfloat16, matmul=matmul, **options
        )
        fw.adapters(model).add(self.lora, strict=True)
        return model.eval()

    def theirs(self, device: str) -> Any:
        model = flux_transformer(None, **self.setting.sizes)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, copy=True)
        diffusers.FluxPipeline(*[None] * 6, model).load_lora_weights(str(self.lora))
        return model

    def step(self, model: Any) -> Work:
        return flux_step(model, self.setting.pixels, self.device)

    def result(self, name: str, model: Any) -> Result:
        """Alone on the device, so that its peak is its own."""
        if self.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        (seconds,) = race({name: self.step(model)}, rounds=5).values()
        peak = torch.cuda.max_memory_reserved() if self.device == "cuda" else None
        fw.drain(model)
        return Result(name, seconds, peak_bytes=peak)

    def native(self, name: str, *options: object) -> Result:
        """The second picture's steps, when the weights are where they belong."""
        size = ["--width", self.setting.pixels, "--height", self.setting.pixels, "--t5-length", 512]
        model = ["--model", self.pipeline, "--lora", self.lora, "--device", self.device]
        job = [
            "-p",
            "a fox",
            "--seed",
            1,
            "--seed",
            2,
            "--steps",
            _NATIVE_STEPS,
            "--matmul",
            "fast",
        ]
        output = ["--dtype", "bf16", "--verbose", "-o", self.folder / "picture.png"]
        log = run([EXECUTABLE, "generate", *model, *size, *job, *output, *options])[2]
        return Result(name, float(re.findall(r"sampling took (\S+) s", log)[-1]) / _NATIVE_STEPS)

    def resident(self) -> Iterator[Row]:
        results = [
            self.result(f"FLUX step from Python, {matmul}", self.ours(matmul, device=self.device))
            for matmul in ("fast", "precise")
        ]
        peer = self.result("diffusers bf16", self.theirs(self.device))
        yield from (Row(results[0], peer, "1.5×"), Row(results[1], peer))
        yield Row(self.native("FLUX step of generate, fast"), peer, "2×")

    def within_8_gib(self) -> Iterator[Row]:
        budget = "vram" if self.device == "cuda" else "ram"
        model = self.ours("fast")
        options: dict[str, Any] = {budget: "8GiB"}
        fw.place(model, devices=self.device, **options)
        ours = self.result("FLUX step from Python in 8 GiB", model)
        native = self.native("FLUX step of generate in 8 GiB", f"--{budget}", "8GiB")
        model = self.theirs("cpu")
        # diffusers refuses to offload without an accelerator.
        with patch.object(
            torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda")
        ):
            model.enable_group_offload(
                torch.device(self.device),
                num_blocks_per_group=1,
                use_stream=self.device == "cuda",
                record_stream=self.device == "cuda",
            )
        peer = self.result("group offloading", model)
        yield from (Row(ours, peer, "3×"), Row(native, peer, "3×"))

    def kernel(self, name: str, moved_bytes: int, ours: Work, theirs: Work) -> Row:
        def repeated(work: Work) -> Callable[[], None]:
            def loop() -> None:
                for _ in range(_REPEATS):
                    work()

            return loop

        seconds = race({"ours": repeated(ours), "theirs": repeated(theirs)}, rounds=3)
        own, peer = (seconds[side] / _REPEATS for side in ("ours", "theirs"))
        return Row(
            Result(f"{name}, {moved_bytes / own / 1e9:.0f} GB/s", own), Result("PyTorch", peer)
        )

    def weight_kernels(self) -> Iterator[Row]:
        plain = nn.Linear(3072, 3 * self.setting.tokens, bias=False, device=self.device).bfloat16()
        codes = plain.weight.to(torch.float8_e4m3fn)
        yield self.kernel(
            "Copy, for the bus's own rate",
            2 * plain.weight.nbytes,
            plain.weight.clone,
            plain.weight.clone,
        )
        for format in ("fp8_e4m3", "fp8_e5m2", "int8", "int8_convrot", "Q8_0", "Q4_K", "Q6_K"):
            layer: Any = nn.Linear(
                3072, plain.out_features, bias=False, device=self.device
            ).bfloat16()
            if format[0] == "Q":
                fw.load(layer, self.random_gguf(format, plain.out_features))
            else:
                fw.quantize(layer, format)
            moved = layer.weight.stored_bytes + plain.weight.nbytes
            yield self.kernel(
                f"Decode {format}",
                moved,
                layer.weight.dequantize,
                lambda: codes.bfloat16().mul_(0.5),
            )

    def random_gguf(self, format: str, rows: int) -> Path:
        kind = gguf.GGMLQuantizationType[format]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = torch.randint(48, (rows, 3072 // values * size), dtype=torch.uint8)
        return write_gguf(self.folder / f"{format}.gguf", [("weight", blocks, format)])

    def activation_kernels(self) -> Iterator[Row]:
        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, device=self.device).bfloat16()

        tokens = self.setting.tokens
        x, wide, vector, gain = noise(tokens, 3072), noise(tokens, 12288), noise(3072), noise(128)
        output, turns = torch.empty_like(x), noise(tokens, 128).float()

        def turned() -> Tensor:
            heads = F.rms_norm(x.view(tokens, -1, 128), [128], gain)
            swapped = heads.view(tokens, -1, 64, 2).flip(3).flatten(2)
            return (heads * turns[:, None] + swapped * turns[:, None]).bfloat16()

        for name, moved, ours, theirs in (
            (
                "Round tokens to FP8",
                wide.nbytes * 3 // 2,
                lambda: _core.round_tokens(wide, torch.float8_e4m3fn),
                lambda: (wide * (448 / wide.abs().amax(1, True))).to(torch.float8_e4m3fn),
            ),
            (
                "Norm and modulate",
                2 * x.nbytes,
                lambda: _core.normalize(x, True, 1e-6, vector, 1, vector),
                lambda: F.layer_norm(x, [3072]) * (1 + vector) + vector,
            ),
            (
                "GELU",
                2 * wide.nbytes,
                lambda: _core.tanh_gelu(wide, None),
                lambda: F.gelu(wide, approximate="tanh"),
            ),
            (
                "QK norm and RoPE",
                2 * x.nbytes,
                lambda: _core.normalize_and_turn(x, gain, 1e-6, turns, turns, output),
                turned,
            ),
            (
                "Gate and add",
                3 * x.nbytes,
                lambda: _core.add_gated(x, vector, output, output),
                lambda: x + vector * output,
            ),
        ):
            yield self.kernel(name, moved, ours, theirs)

    def products(self) -> Iterator[Row]:
        plain = nn.Linear(3072, 12288, device=self.device).bfloat16()
        x = torch.randn(self.setting.tokens, 3072, device=self.device).bfloat16()
        matmul: Any
        for format, matmul in (("fp8_e4m3", "precise"), ("fp8_e4m3", "fast"), ("int8", "fast")):
            layer = nn.Linear(3072, 12288, device=self.device).bfloat16()
            layer.load_state_dict(plain.state_dict())
            (path,) = fw.quantize(layer, format, matmul=matmul).paths.values()
            row = self.kernel("", 0, functools.partial(layer, x), lambda: plain(x))
            name = f"{len(x)} × 3072 × 12288, {format}, {path.split(' (')[0]}"
            yield replace(
                row, ours=Result(name, row.ours.seconds, relative_error(layer(x), plain(x)))
            )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    arguments = parser.parse_args()
    machine = (
        "A rehearsal on the CPU: these figures mean nothing"
        if arguments.rehearse
        else torch.cuda.get_device_name()
    )
    with scratch_folder() as folder:
        bench = Bench(_REHEARSAL if arguments.rehearse else _REAL, Path(folder))
        cases = [
            Case("P11", "resident", bench.resident),
            Case("P12", "within 8 GiB", bench.within_8_gib),
            Case("K", "decoding", bench.weight_kernels),
            Case("K", "fused steps", bench.activation_kernels),
            Case("K", "products", bench.products),
        ]
        return run_cases(cases, arguments, machine)


if __name__ == "__main__":
    sys.exit(main())
