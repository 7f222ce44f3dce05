import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import flyweight as fw
from support import error, lora_for, peak_growth_bytes, same, small_net, snapshot, with_lora
from vectors import CASES

PROGRAM = Path(sys.executable).with_name("flyweight")
FLUX = CASES["flux_kohya_on_bfl"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def lora_file(tmp_path):
    save_file(lora_for(small_net(), ["0"]), tmp_path / "lora.safetensors")
    return tmp_path / "lora.safetensors"


def test_help_and_version(command):
    assert all(word in command("--help").stdout for word in ("merge", "inspect"))
    assert "FILE[:STRENGTH]" in command("merge", "--help").stdout
    version = command("--version").stdout
    assert fw.__version__ in version
    assert f"torch {torch.__version__.split('+')[0]}" in version
    assert fw.storage(small_net()).kernel.split()[0] in version
    assert f"threads {torch.get_num_threads()}" in version


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name a command"),
        (["blend"], 2, "blend"),
        (["merge", FLUX.base, "-o", "out"], 2, "--lora"),
        (
            ["merge", FLUX.base, "--lora", f"{FLUX.adapter}:0,8", "-o", "out"],
            2,
            "'0,8' is not a strength",
        ),
        (["merge", FLUX.base, "--lora", f"{FLUX.adapter}:nan", "-o", "out"], 2, "not a strength"),
        (["merge", FLUX.base, "--lora", FLUX.adapter, "--to", "int4", "-o", "out"], 2, "int4"),
        (
            ["merge", FLUX.base, "--lora", FLUX.adapter, "--rounding", "up", "-o", "out"],
            2,
            "stochastic",
        ),
        (["merge", FLUX.base, "--lora", "absent:0.5", "-o", "out"], 1, "absent: No such file"),
        (["merge", FLUX.base, "--lora", FLUX.base, "-o", "out"], 1, "not an adapter"),
        (
            ["merge", FLUX.base, "--lora", CASES["wan_musubi"].adapter, "-o", "out"],
            1,
            "seems to be for Wan",
        ),
        (["merge", FLUX.base, "--lora", FLUX.adapter, "-o", "absent/out"], 1, "No such file"),
        (
            [
                "merge",
                CASES["t5_kohya_te3"].base,
                "--lora",
                CASES["t5_kohya_te3"].adapter,
                "--strict",
                "-o",
                "out",
            ],
            1,
            "lora_te1",
        ),
        (["inspect", FLUX.base, "--against", FLUX.base], 1, "is a checkpoint"),
    ],
)
def test_failures_name_the_cause_and_write_nothing(
    arguments, status, cause, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = command(*arguments)
    assert result.returncode == status
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


class TestMerge:
    def test_stacks_files_with_any_name_and_keeps_metadata(self, command, file, lora_file, out):
        plain, lora = small_net(), load_file(lora_file)
        save_file(plain.state_dict() | {"steps": torch.tensor(7)}, file, {"title": "a\n猫"})
        odd = shutil.copy(lora_file, lora_file.with_name("v2: 猫:3"))
        result = command(
            "merge",
            "--lora",
            odd,
            file,
            "--lora",
            f"{odd}:-.25",
            "--lora",
            f"{lora_file}:+1e-1",
            "-o",
            out,
        )
        assert "100.0% of the delta was kept" in result.stdout
        torch.testing.assert_close(
            load_file(out), with_lora(plain, lora, 0.85).state_dict() | {"steps": torch.tensor(7)}
        )
        assert safe_open(out, "pt").metadata() == {"title": "a\n猫"}

    @pytest.mark.parametrize("format", ["fp8_e4m3", "int8", "bf16"])
    @pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
    def test_gives_the_bytes_that_python_gives(
        self, format, rounding, command, file, lora_file, out
    ):
        model, merged = small_net(), small_net()
        fw.quantize(model, format)
        fw.save(model, file)
        command("merge", file, "--lora", lora_file, "--rounding", rounding, "-o", out)
        fw.adapters(model).add(lora_file)
        fw.adapters(model).merge(rounding)
        fw.load(merged, out)
        assert same(snapshot(merged), snapshot(model))

    def test_quantizes_linear_layers_with_one_rounding(self, command, file, lora_file, out):
        plain = small_net()
        save_file(plain.state_dict(), file)
        command(
            "merge",
            file,
            "--lora",
            lora_file,
            "--to",
            "fp8_e4m3",
            "--rounding",
            "nearest",
            "-o",
            out,
        )
        expected = with_lora(plain, load_file(lora_file))
        fw.quantize(expected, "fp8_e4m3")
        merged = small_net()
        assert list(fw.load(merged, out).converted) == ["0.weight", "3.weight"]
        torch.testing.assert_close(snapshot(merged), snapshot(expected))

    def test_keeps_a_legacy_layout_and_a_prefix(self, command, file, lora_file, out):
        codes = (torch.randn(128, 96) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        layer = {
            "0.weight": codes,
            "0.scale_weight": torch.tensor([1e-3]),
            "0.scale_input": torch.ones(1),
            "scaled_fp8": codes[:0, 0].clone(),
        }
        save_file({f"model.diffusion_model.{key}": value for key, value in layer.items()}, file)
        command("merge", file, "--lora", lora_file, "-o", out)
        merged, lora = (
            {key.split("model.")[-1]: value for key, value in load_file(out).items()},
            load_file(lora_file),
        )
        assert {k: v.shape for k, v in merged.items()} == {k: v.shape for k, v in layer.items()}
        expected = codes.float() * 1e-3 + lora["0.lora_B.weight"] @ lora["0.lora_A.weight"]
        assert error(merged["0.weight"].float() * merged["0.scale_weight"], expected) < 0.05

    def test_reaches_every_model_of_an_all_in_one_file(self, command, file, out):
        parts = {
            "model.diffusion_model.": FLUX,
            "text_encoders.t5xxl.transformer.": CASES["t5_onetrainer_te2"],
        }
        save_file(
            {
                prefix + k: v
                for prefix, case in parts.items()
                for k, v in load_file(case.base).items()
            },
            file,
        )
        loras = [
            word
            for case in parts.values()
            for word in ("--lora", f"{case.adapter}:{case.strength}")
        ]
        assert command("merge", file, *loras, "--strict", "-o", out).returncode == 0
        expected = {
            prefix + k: v for prefix, case in parts.items() for k, v in case.expected().items()
        }
        torch.testing.assert_close(load_file(out), expected, rtol=1e-4, atol=1e-5)

    @pytest.mark.parametrize(
        ("tensors", "layer", "transposed", "changed"),
        [
            (
                {"h.0.c_attn.weight": (8, 24), "h.0.c_proj.weight": (8, 8)},
                "h.0.c_proj",
                True,
                ["h.0.c_proj.weight"],
            ),
            (
                {"h.0.c_attn.weight": (24, 8), "h.0.c_proj.weight": (8, 8)},
                "h.0.c_proj",
                False,
                ["h.0.c_proj.weight"],
            ),
            (
                {"conditioner.embedders.1.model.text_projection": (8, 8)},
                "lora_te2_text_projection",
                True,
                ["conditioner.embedders.1.model.text_projection"],
            ),
            (
                {"shared.weight": (8, 8), "encoder.embed_tokens.weight": (8, 8)},
                "shared",
                False,
                ["shared.weight", "encoder.embed_tokens.weight"],
            ),
        ],
    )
    def test_knows_transposed_and_tied_tensors(
        self, tensors, layer, transposed, changed, command, file, lora_file, out
    ):
        base, down, up = (
            {name: torch.zeros(shape) for name, shape in tensors.items()},
            torch.randn(2, 8),
            torch.randn(8, 2),
        )
        save_file(base, file)
        save_file({f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}, lora_file)
        command("merge", file, "--lora", lora_file, "-o", out)
        torch.testing.assert_close(
            load_file(out),
            base | dict.fromkeys(changed, (up @ down).T if transposed else up @ down),
        )

    def test_never_overwrites_a_shard(self, command, file, lora_file):
        save_file(small_net().state_dict(), file)
        (index := file.with_name("index.json")).write_text(
            json.dumps({"weight_map": {"0.weight": file.name}})
        )
        assert command("merge", index, "--lora", lora_file, "-o", file).returncode == 2

    def test_never_overwrites_an_input(self, command, file, lora_file):
        save_file(small_net().state_dict(), file)
        for target in (file, lora_file):
            before = target.read_bytes()
            assert command("merge", file, "--lora", lora_file, "-o", target).returncode == 2
            assert target.read_bytes() == before

    @pytest.fixture
    def long_merge(self, file, tmp_path, out):
        """Arguments for 200 MB of work."""
        weight, factor = torch.randn(1024, 1024).bfloat16(), torch.randn(1024, 4)
        save_file({f"{i}.weight": weight.clone() for i in range(100)}, file)
        lora = {
            f"{i}.lora_{side}.weight": value.clone()
            for i in range(100)
            for side, value in (("A", factor.view(4, -1)), ("B", factor))
        }
        save_file(lora, tmp_path / "lora")
        out.write_bytes(b"old")
        return ["merge", file, "--lora", tmp_path / "lora", "-o", out]

    def test_holds_one_tensor_at_a_time(self, command, long_merge, out):
        assert peak_growth_bytes(lambda: command(*long_merge)) < 40e6
        assert out.stat().st_size > 200e6

    def test_shows_progress_on_a_terminal_and_cleans_up_when_interrupted(self, long_merge, out):
        terminal, child_end = pty.openpty()
        with subprocess.Popen(
            [PROGRAM, *long_merge], stderr=child_end, stdout=subprocess.DEVNULL
        ) as process:
            os.close(child_end)
            shown = b""
            while b"merging [" not in shown:
                shown += os.read(terminal, 100)
            process.send_signal(signal.SIGINT)
        os.close(terminal)
        assert process.returncode == 1
        assert out.read_bytes() == b"old"
        assert len(list(out.parent.iterdir())) == 3

    def test_cleans_up_when_there_is_no_room(self, command, long_merge, out):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
        try:
            result = command(*long_merge)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (result.returncode, str(out) in result.stderr) == (1, True)
        assert out.read_bytes() == b"old"
        assert len(list(out.parent.iterdir())) == 3


class TestInspect:
    @pytest.mark.parametrize(
        ("case", "architecture"),
        [
            ("flux_kohya_on_bfl", "FLUX.1 (BFL names)"),
            ("flux_comfy_on_diffusers", "FLUX.1 (diffusers names)"),
            ("wan_musubi", "Wan (original names)"),
            ("wan_comfy_on_diffusers", "Wan (diffusers names)"),
            ("sdxl_attn_processor", "SD or SDXL UNet (diffusers names)"),
            ("t5_kohya_te3", "T5"),
        ],
    )
    def test_names_the_architecture(self, case, architecture, command):
        assert f"architecture: {architecture}\n" in command("inspect", CASES[case].base).stdout

    @pytest.mark.parametrize(
        ("layer", "architecture"),
        [
            ("unet.up_blocks.0.attentions.1.transformer_blocks.0.attn1.to_q", "SD or SDXL"),
            ("transformer.transformer_blocks.7.attn.to_q", "FLUX.1"),
            ("lora_unet_blocks_12_self_attn_q", "Wan"),
            ("transformer.transformer_blocks.0.attn1.to_q", "an unknown"),
        ],
    )
    def test_recognises_an_adapter_for_one_layer(self, layer, architecture, command, file):
        save_file({f"{layer}.diff": torch.ones(2, 2)}, file)
        assert f"adapter for {architecture}" in command("inspect", file).stdout

    def test_refuses_metadata_that_nests_without_end(self, command, file):
        metadata = '{"x":' + "[" * 200000 + "]" * 200000 + ',"r":2,"lora_alpha":2}'
        save_file({"a.diff": torch.ones(2)}, file, {"lora_adapter_metadata": metadata})
        assert "nests more than" in command("inspect", file).stderr

    def test_gives_a_checkpoints_layout_and_formats(self, command, file):
        model = small_net()
        fw.quantize(model, "int8")
        fw.save(model, file)
        found = json.loads(command("inspect", file, "--json").stdout)
        assert found["layout"] == "ComfyUI (weight_scale)"
        assert found["formats"]["int8, scaled per row"] == {
            "tensors": 2,
            "values": 128 * 136,
            "bytes": 128 * 136,
        }

    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    @pytest.mark.filterwarnings("ignore::flyweight.AdapterWarning")
    def test_foretells_what_adding_an_adapter_does(self, case, command):
        found = json.loads(
            command("inspect", case.adapter, "--against", case.base, "--json").stdout
        )
        report = fw.adapters(case.model()).add(case.adapter)
        for fact in ("applied", "skipped", "parameters", "algebras", "ranks", "scales"):
            assert found[fact] == getattr(report, fact), fact

    def test_gives_an_adapters_dialect_rank_and_scale_and_no_terminal_codes(self, command, file):
        lora = {
            f"lora_unet_{key}": value
            for key, value in lora_for(small_net(), ["0"], rank=16, alpha=4).items()
        }
        save_file(lora | {"\x1b[2J": torch.ones(1)}, file)
        text = command("inspect", file).stdout
        assert all(line in text for line in ("dialect: kohya", "rank: 16", "scale: 0.25", "?[2J"))
