"""`flyweight generate` against diffusers' FluxPipeline in f32, with the same weights and seed."""

import copy
import json
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file

import packed
from flux_folders import (
    SAMPLES,
    SHAPES,
    bfl_names,
    draw,
    load_pipeline,
    pixels_of,
    psnr,
    random_pipeline,
)
from flyweight import _core
from support import error, lora_for, round_in_place, with_lora

PROMPT = "a red circle on a blue background"
SAME = 55  # dB. On random models another prompt can give 50.
SMALL = ("--width", 32, "--height", 24, "--steps", 3)


@pytest.fixture
def generate(command, tmp_path):
    """Returns the pixels, or with `status` what was said on failing."""

    def run(model, *options, status=0, prompt=PROMPT, device="cpu", dtype="f32"):
        output = tmp_path / "out.png"
        output.unlink(missing_ok=True)
        result = command(
            "generate", "--model", model, "--prompt", prompt, "-o", output,
            "--device", device, "--dtype", dtype, *options,
        )  # fmt: skip
        assert result.returncode == status, result.stderr
        assert output.exists() == (status == 0)
        run.stderr = result.stderr
        return result.stderr if status else pixels_of(output)

    return run


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    """A random pipeline and its folder. Tests copy what they change."""
    torch.manual_seed(0)
    pipeline, folder = random_pipeline(), tmp_path_factory.mktemp("dev")
    pipeline.save_pretrained(folder)
    return pipeline, folder


@pytest.fixture
def folder_copy(dev, tmp_path):
    return shutil.copytree(dev[1], tmp_path / "copy")


def transformer_file(folder):
    return folder / "transformer" / "diffusion_pytorch_model.safetensors"


def test_the_sample_draws_what_diffusers_draws_and_what_is_asked(generate, device):
    ours = generate(SHAPES, "--steps", 8, "--seed", 5, device=device)
    assert psnr(ours, draw(load_pipeline(SHAPES), PROMPT, 128, 128, 8, seed=5)) > SAME
    assert ours[64, 64].argmax() == 0 and ours[4, 4].argmax() == 2


def test_the_sample_with_both_loras(generate, device):
    pipeline = load_pipeline(SHAPES)
    for name in ("outline", "stripes"):
        pipeline.load_lora_weights(SAMPLES, weight_name=f"{name}.safetensors", adapter_name=name)
    pipeline.set_adapters(["outline", "stripes"], [0.9, 0.7])
    uses = ["outline.safetensors:0.9", "stripes.safetensors:0.7"]
    loras = [f"--lora={SAMPLES / use}" for use in uses]
    ours = generate(SHAPES, "--steps", 8, "--strict", *loras, device=device)
    assert psnr(ours, draw(pipeline, PROMPT, 128, 128, 8)) > SAME
    assert psnr(ours, generate(SHAPES, "--steps", 8, device=device)) < 20


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("bf16", []), ("f16", []), ("bf16", ["--quantize", "int8", "--matmul", "fast"])],
)
def test_narrower_arithmetic_draws_the_same_scene(generate, device, dtype, options):
    ours = generate(SHAPES, "--steps", 8, *options, device=device, dtype=dtype)
    assert psnr(ours, generate(SHAPES, "--steps", 8)) > 28


@pytest.mark.parametrize(
    ("options", "width", "height"),
    [
        ({}, 32, 32),
        ({"heads": 3, "head_width": 20, "axes": (4, 6, 10), "levels": (8, 16, 16)}, 24, 136),
        ({"levels": (96, 128)}, 28, 76),
        ({"dev": False, "levels": (12,), "feed_forward_proj": "relu"}, 22, 10),
        ({"dev": False, "heads": 1, "head_width": 128, "axes": (16, 56, 56)}, 48, 36),
    ],
)
def test_random_models_of_other_sizes(generate, device, tmp_path, options, width, height):
    pipeline = random_pipeline(**options)
    pipeline.save_pretrained(tmp_path / "model")
    guidance = ["--guidance", 2] if options.get("dev", True) else []
    size = ["--width", width, "--height", height, "--steps", 4, "--seed", 2**40]
    expected = draw(pipeline, PROMPT, width, height, 4, seed=2**40, guidance=2)
    assert psnr(generate(tmp_path / "model", *size, *guidance, device=device), expected) > SAME
    assert psnr(generate(tmp_path / "model", *size, prompt="a star"), expected) < SAME


def test_the_t5_length_can_be_set_and_matters(generate, dev):
    pipeline, folder = dev
    ours = generate(folder, *SMALL, "--t5-length", 12)
    assert psnr(ours, draw(pipeline, PROMPT, 32, 24, 3, length=12)) > SAME
    assert not np.array_equal(ours, generate(folder, *SMALL))


@pytest.mark.parametrize("layout", ["folder", "separate files", "all in one"])
def test_every_layout_with_loras_on_the_encoders_too(generate, dev, tmp_path, layout):
    pipeline, folder = copy.deepcopy(dev[0]), dev[1]
    tensors = {
        "transformer": bfl_names(pipeline.transformer.state_dict()),
        "t5": load_file(folder / "text_encoder_2/model.safetensors"),
        "clip": load_file(folder / "text_encoder/model.safetensors"),
        "vae": pipeline.vae.state_dict(),
    }
    files = []
    if layout == "separate files":
        for part, own in tensors.items():
            save_file(own, tmp_path / f"{part}.safetensors")
            files += [f"--{part}", tmp_path / f"{part}.safetensors"]
        files = [*files[1:], "--base", folder]
    elif layout == "all in one":
        encoders = [f"text_encoders.{name}.transformer" for name in ("t5xxl", "clip_l")]
        prefixes = ["model.diffusion_model", *encoders, "vae"]
        parts = zip(prefixes, tensors.values(), strict=True)
        save_file({f"{p}.{n}": t for p, own in parts for n, t in own.items()}, tmp_path / "all.sft")
        files = [tmp_path / "all.sft", "--base", folder]

    for i, name in enumerate(("transformer", "text_encoder", "text_encoder_2")):
        model = getattr(pipeline, name)
        linears = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
        lora = lora_for(model, linears, size=0.15, alpha=2.0)
        save_file({f"{name}.{key}": t for key, t in lora.items()}, tmp_path / f"{i}.safetensors")
        before = draw(pipeline, PROMPT, 32, 24, 3)
        setattr(pipeline, name, with_lora(model, lora, 1.5))
        assert psnr(draw(pipeline, PROMPT, 32, 24, 3), before) < SAME
    loras = [x for i in range(3) for x in ("--lora", f"{tmp_path}/{i}.safetensors:1.5")]
    ours = generate(*files or [folder], *SMALL, *loras, "--strict")
    assert psnr(ours, draw(pipeline, PROMPT, 32, 24, 3)) > SAME


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8"])
def test_quantizing_on_the_way_equals_a_converted_file(generate, command, dev, folder_copy, format):
    pipeline, folder = copy.deepcopy(dev[0]), dev[1]
    for name in ("transformer", "text_encoder", "text_encoder_2"):
        (source,) = (folder / name).glob("*.safetensors")
        command("convert", source, "--to", format, "-o", folder_copy / name / source.name)
        model = getattr(pipeline, name)
        inner = re.compile(r"(_blocks|\.block|\.layers)\.")
        names = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
        round_in_place(model, {f"{n}.weight": format for n in names if inner.search(n)})
    ours = generate(folder, *SMALL, "--quantize", format)
    assert np.array_equal(ours, generate(folder_copy, *SMALL))
    assert psnr(ours, draw(pipeline, PROMPT, 32, 24, 3)) > SAME


def test_a_gguf_transformer(generate, dev, tmp_path):
    pipeline, folder = copy.deepcopy(dev[0]), dev[1]
    kind = gguf.GGMLQuantizationType.Q5_1
    tensors = bfl_names(pipeline.transformer.state_dict())
    for name in [name for name, t in tensors.items() if "blocks" in name and t.dim() == 2]:
        raw = gguf.quantize(tensors[name].numpy(), kind)
        tensors[name] = packed.Packed("q5_1", tensors[name], {"weight": torch.from_numpy(raw)})
    for name, weight in pipeline.transformer.named_parameters():
        if "blocks" in name and weight.dim() == 2:
            raw = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.from_numpy(gguf.dequantize(raw, kind))
    packed.write_gguf(tmp_path / "flux.gguf", tensors)
    ours = generate(tmp_path / "flux.gguf", "--base", folder, *SMALL)
    assert psnr(ours, draw(pipeline, PROMPT, 32, 24, 3)) > SAME


def test_bypass_leaves_the_term_out_which_is_not_guidance_zero(generate, dev):
    pipeline = copy.deepcopy(dev[0])
    embedder = pipeline.transformer.time_text_embed.guidance_embedder
    embedder.register_forward_hook(lambda _, __, output: output * 0)
    ours = generate(dev[1], *SMALL, "--bypass-guidance")
    assert psnr(ours, draw(pipeline, PROMPT, 32, 24, 3)) > SAME
    assert psnr(ours, generate(dev[1], *SMALL, "--guidance", 0)) < 50


def test_several_prompts_and_seeds_equal_single_runs_and_record_their_settings(
    generate, command, dev, tmp_path
):
    prompts = ["a star", 'crème brûlée, 雪 🦊\n"quoted"']
    lora = tmp_path / "private folder" / "ink.safetensors"
    lora.parent.mkdir()
    save_file(lora_for(dev[0].transformer, ["proj_out"]), lora)
    options = [*SMALL, "--lora", f"{lora}:0.5"]
    result = command(
        "generate", "--model", dev[1], "-p", prompts[0], "-p", prompts[1], "--seed", 7,
        "--seed", "010", "-o", tmp_path / "many.png", "--device", "cpu", *options,
    )  # fmt: skip
    paths = result.stdout.splitlines()
    assert paths == [str(tmp_path / f"many-{i}.png") for i in (1, 2, 3, 4)]
    for path, (prompt, seed) in zip(paths, [(p, s) for p in prompts for s in (7, 10)], strict=True):
        alone = generate(dev[1], *options, "--seed", seed, prompt=prompt)
        assert np.array_equal(pixels_of(path), alone)
        with Image.open(path) as image:
            settings = json.loads(image.text["flyweight"])
            assert image.text["parameters"].startswith(f"{prompt}\nSteps: 3")
            assert "private" not in str(image.text)
        expected = {"prompt": prompt, "seed": seed, "width": 32, "guidance": 3.5, "t5_length": 200}
        assert expected.items() <= settings.items()
        assert settings["loras"] == [{"file": "ink.safetensors", "strength": 0.5}]


def test_a_split_over_devices_draws_the_same(generate, dev, device):
    second = "cuda:1" if device == "cuda" and torch.cuda.device_count() > 1 else "cpu:1"
    tight = ["--vram", "2M"] if (device, second) == ("cuda", "cpu:1") else []
    ours = generate(dev[1], *SMALL, "--device", second, *tight, "--verbose", device=f"{device}:0")
    assert second in generate.stderr
    assert psnr(ours, generate(dev[1], *SMALL)) > SAME


def test_the_smallest_budget_holds_for_the_process_and_keeps_the_picture(generate, tmp_path):
    """Its VAE's maps, of 16 MiB each, then have no room."""
    random_pipeline(heads=8, levels=(16, 16, 16, 16)).save_pretrained(tmp_path / "model")
    options = ["--width", 512, "--height", 512, "--steps", 1]
    measure = (
        "import resource, sys; from flyweight.__main__ import main; status = main(); "
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss); sys.exit(status)"
    )

    def within(budget):
        arguments = ["generate", "--model", tmp_path / "model", "-p", PROMPT, "--device", "cpu"]
        arguments += ["-o", tmp_path / "tight.png", "--ram", budget, *options]
        # From a shell, since a process starts with the peak of the one that it was forked from.
        line = ["sh", "-c", '"$@"; exit', "-", sys.executable, "-c", measure, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True)

    refusal = within("100M")
    assert refusal.returncode == 1 and not (tmp_path / "tight.png").exists()
    least = int(re.search(r"smallest that works is (\d+)MiB", refusal.stderr)[1])
    result = within(f"{least}MiB")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) <= least * 1024
    assert psnr(pixels_of(tmp_path / "tight.png"), generate(tmp_path / "model", *options)) > 60


@pytest.mark.parametrize(
    ("part", "tensor", "place"),
    [
        ("transformer", "transformer_blocks.1.ff.net.2.weight", "step 1 of 3, in double block 1"),
        ("transformer", "single_transformer_blocks.0.attn.to_k.bias", "in single block 0"),
        ("transformer", "proj_out.bias", "in the last layer"),
        ("text_encoder_2", "encoder.block.1.layer.0.SelfAttention.v.weight", "T5"),
        ("vae", "decoder.up_blocks.1.resnets.0.conv1.bias", "VAE"),
    ],
)
def test_a_nan_stops_the_run_and_is_located(generate, folder_copy, device, part, tensor, place):
    (file,) = (folder_copy / part).glob("*.safetensors")
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    tensors[tensor].view(-1)[3] = torch.nan
    save_file(tensors, file)
    message = generate(folder_copy, *SMALL, status=1, device=device)
    assert "NaN" in message and place in message


def test_every_missing_part_is_named_with_where_to_get_it(generate, dev, folder_copy):
    message = generate(transformer_file(dev[1]), status=1)
    for advice in ("--t5", "--clip", "--vae", "--tokenizers", "ae.safetensors", "huggingface.co"):
        assert advice in message
    shutil.rmtree(folder_copy / "text_encoder_2")
    message = generate(folder_copy, status=1)
    assert str(folder_copy / "text_encoder_2") in message and "--vae" not in message
    swapped = generate(dev[1], "--t5", dev[1] / "text_encoder", status=1)
    assert "The T5 text encoder is not in" in swapped
    assert "does not belong" in generate(dev[1], "--t5", SHAPES / "text_encoder_2", status=1)


def test_a_model_that_is_not_whole_or_not_known_is_refused(generate, dev, folder_copy, tmp_path):
    tensors = load_file(transformer_file(dev[1]))
    for changed, cause in (
        (
            {n: t for n, t in tensors.items() if "single_transformer_blocks.1" not in n},
            "num_single",
        ),
        ({n: t for n, t in tensors.items() if n != "proj_out.bias"}, "has no proj_out.bias"),
        (tensors | {"controlnet_blocks.0.weight": torch.ones(2, 2)}, "no place for"),
        (tensors | {"x_embedder.weight": torch.ones(64, 32)}, "control image"),
    ):
        save_file(changed, transformer_file(folder_copy))
        assert cause in generate(folder_copy, status=1)
    save_file(tensors, tmp_path / "alone.safetensors")
    parts = {"t5": "text_encoder_2", "clip": "text_encoder", "vae": "vae", "tokenizers": ""}
    options = [x for option, name in parts.items() for x in (f"--{option}", dev[1] / name)]
    assert "axes_dims_rope" in generate(tmp_path / "alone.safetensors", *options, status=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--width", 30], "multiple of 4, such as 28 or 32"),
        (["--height", 100000], "to 8192"),
        (["--steps", 0], "from 1 to 1000"),
        (["--seed", "1.5"], "whole number"),
        (["--guidance", "nan"], "such as 3.5"),
        (["--guidance", 2, "--bypass-guidance"], "both given and bypassed"),
        (["--quantize", "nf4"], "Unknown weight format"),
        (["--ram", "lots"], "lots"),
        (["--guidance", ""], "cannot be empty"),
    ],
)
def test_wrong_usage(generate, dev, options, cause):
    assert cause in generate(dev[1], *options, status=2)


def test_an_output_that_cannot_be_written_is_refused_first(command, dev, tmp_path):
    start = ["generate", "--model", dev[1], "-p", "x", "-o"]
    assert command(*start, transformer_file(dev[1])).returncode == 2
    assert "absent" in command(*start, tmp_path / "absent" / "out.png").stderr


def test_a_long_prompt_warns_and_is_cut_as_in_diffusers(generate, dev):
    prompt = "a red star and " * 80
    assert psnr(generate(dev[1], *SMALL, prompt=prompt), draw(dev[0], prompt, 32, 24, 3)) > SAME
    assert "too long" in generate.stderr
    assert psnr(generate(dev[1], *SMALL, prompt=""), draw(dev[0], "", 32, 24, 3)) > SAME
    assert "warning" not in generate.stderr


def test_configs_saved_on_windows_read_the_same(generate, dev, folder_copy):
    for i, config in enumerate(folder_copy.glob("*/*config.json")):
        encoding = "utf-8-sig" if i % 2 or "tokenizer" in config.name else "utf-16"
        config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert np.array_equal(generate(folder_copy, *SMALL), generate(dev[1], *SMALL))


def test_another_model_s_config_is_never_trusted(generate, dev, tmp_path):
    (source,) = (dev[1] / "vae").glob("*.safetensors")
    other = json.loads((dev[1] / "vae/config.json").read_text()) | {"scaling_factor": 0.13}
    (tmp_path / "config.json").write_text(json.dumps(other))
    ours = generate(dev[1], *SMALL, "--vae", shutil.copy(source, tmp_path / "ae.safetensors"))
    assert np.array_equal(ours, generate(dev[1], *SMALL))
    shutil.copy(SHAPES / "vae" / source.name, tmp_path / "ae.safetensors")
    assert "config" in generate(dev[1], "--vae", tmp_path / "ae.safetensors", status=1)


def test_a_base_lends_its_schedule_and_config_to_a_shorter_transformer(
    generate, dev, folder_copy, tmp_path
):
    pipeline = copy.deepcopy(dev[0])
    del pipeline.transformer.single_transformer_blocks[1]
    save_file(pipeline.transformer.state_dict(), file := tmp_path / "lite.safetensors")
    transformer_file(folder_copy).unlink()
    (folder_copy / "model_index.json").unlink()
    usual = draw(pipeline, PROMPT, 32, 24, 3)
    for shift in (6, 1):  # the second is schnell's, which a dev transformer does not take
        pipeline.scheduler = type(pipeline.scheduler)(shift=shift)
        pipeline.scheduler.save_config(folder_copy / "scheduler")
        expected = usual if shift == 1 else draw(pipeline, PROMPT, 32, 24, 3)
        assert psnr(generate(file, "--base", folder_copy, *SMALL), expected) > SAME


def test_an_index_or_a_shard_stands_for_its_whole(generate, dev, tmp_path):
    dev[0].text_encoder_2.save_pretrained(tmp_path / "t5", max_shard_size="50KB")
    shard = max((tmp_path / "t5").glob("model-*.safetensors"))
    ours = generate(dev[1] / "model_index.json", "--t5", shard, *SMALL)
    assert np.array_equal(ours, generate(dev[1], *SMALL))
    (tmp_path / "t5/model.safetensors.index.json").unlink()
    assert "one shard" in generate(dev[1], "--t5", shard, status=1)
    assert "nothing is downloaded" in generate("black-forest-labs/FLUX.1-dev", status=1)


@pytest.mark.parametrize("kind", ["lora", "diff"])
def test_adapters_on_an_embedding_table(generate, dev, tmp_path, kind):
    pipeline = copy.deepcopy(dev[0])
    table = pipeline.text_encoder_2.shared.weight
    down, up = torch.randn(2, table.shape[1]), torch.randn(len(table), 2)
    parts = {"diff": up @ down} if kind == "diff" else {"lora_A.weight": down, "lora_B.weight": up}
    save_file({f"text_encoder_2.shared.{n}": t for n, t in parts.items()}, tmp_path / "a.sft")
    table.data += up @ down
    ours = generate(dev[1], *SMALL, "--lora", tmp_path / "a.sft", "--strict")
    assert (
        psnr(ours, draw(pipeline, PROMPT, 32, 24, 3)) > SAME > psnr(ours, generate(dev[1], *SMALL))
    )


def test_fast_products_that_no_layer_can_take_are_reported(generate, dev):
    generate(dev[1], *SMALL, "--matmul", "fast")
    assert "no effect" in generate.stderr and "not FP8 or INT8" in generate.stderr


def test_t5_matches_transformers_on_real_weights():
    folder = snapshot_download("google/flan-t5-small", allow_patterns=["*.json", "*.safetensors"])
    text = "A watercolour of a fox asleep in snow, at dusk; très détaillé. " * 12
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, padding="max_length", max_length=300, return_tensors="pt").input_ids
    expected = transformers.T5EncoderModel.from_pretrained(folder).double()(ids)[0][0]
    assert error(_core.encode_with_t5(folder, ids[0].tolist()), expected) < 1e-4
