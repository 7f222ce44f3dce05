"""Two gloo ranks on loopback. Run as a script, this file is what each rank does."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import diffusers
import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import flyweight as fw
from support import error, lora_for
from tiny_models import flux, flux_pipeline, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "many_prompts.py"


def torchrun(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launcher, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_the_example_spreads_prompts_and_draws_what_one_process_draws(tmp_path, file):
    pipe, prompts = flux_pipeline(), ["a red fox", "a blue fox", "a fox"]
    pipe.save_pretrained(tmp_path / "flux")
    fw.quantize(pipe.transformer, "fp8_e4m3")
    fw.save(pipe.transformer, file)
    save_file(lora_for(pipe.transformer, ["proj_out"]), tmp_path / "lora")
    printed = torchrun(
        EXAMPLE,
        tmp_path / "flux",
        *prompts,
        "--transformer",
        file,
        "--lora",
        tmp_path / "lora",
        "--size=16",
        "--steps=2",
        "--output",
        tmp_path,
    )
    assert printed.split() == [str(tmp_path / f"{index}.png") for index in range(3)]

    alone = diffusers.FluxPipeline.from_pretrained(
        tmp_path / "flux", transformer=pipe.transformer.bfloat16(), torch_dtype=torch.bfloat16
    )
    fw.adapters(alone).add(tmp_path / "lora")
    pictures = [np.asarray(Image.open(tmp_path / f"{index}.png"), float) for index in range(3)]
    for index, prompt in enumerate(prompts):
        generator = torch.Generator().manual_seed(index)
        expected = np.asarray(
            alone(prompt, width=16, height=16, num_inference_steps=2, generator=generator).images[
                0
            ],
            float,
        )
        # Thread counts differ, and with them the last bits of torch's own operations.
        assert (
            np.abs(pictures[index] - expected).mean()
            < 1
            < np.abs(pictures[index - 1] - expected).mean() / 10
        )


def test_ranks_share_mapped_weights_and_context_parallelism_matches_one_process(file):
    save_file({"weight": torch.randn(4096, 4096).to(torch.float8_e4m3fn)}, file)
    assert torchrun(__file__, file).count("agrees") == 2


def check_sharing(file):
    with fw.empty():
        layer = nn.Linear(4096, 4096, bias=False)
    fw.load(layer, file)
    fw.place(layer, devices="cpu", ram="1GiB")
    layer(torch.ones(4096))
    dist.barrier()
    lines = Path("/proc/self/smaps").read_text().split(file)[1].splitlines()
    kibibytes = {line.split()[0]: line.split()[1] for line in lines[1:8]}
    assert int(kibibytes["Rss:"]) >= 16384
    assert int(kibibytes["Pss:"]) < 0.55 * 16384
    dist.barrier()


def check_context_parallelism():
    torch.manual_seed(0)
    model = flux()
    fw.quantize(model, "int8")
    fw.adapters(model).add(lora_for(model, ["transformer_blocks.0.attn.to_v"]))
    tokens = {
        "hidden_states": torch.randn(2, 1200, 16),
        "img_ids": torch.rand(1200, 3),
        "encoder_hidden_states": torch.randn(2, 8, 48),
        "txt_ids": torch.zeros(8, 3),
    }
    tokens["return_dict"] = False
    expected = run(model, **tokens)
    # diffusers takes an accelerator for granted, and has to be told that the CPU is one.
    with (
        patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
        patch("torch.accelerator.device_count", lambda: 1),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    assert error(run(model, **tokens), expected) < 1e-3


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_sharing(sys.argv[1])
    check_context_parallelism()
    print("agrees", flush=True)
    dist.barrier()
    os._exit(0)  # diffusers' mesh keeps gloo's threads alive, and they can abort an orderly exit
