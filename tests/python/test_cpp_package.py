"""The installed C++ library, as a program outside the tree uses it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from flux_folders import SAMPLES, SHAPES, pixels_of

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "dev"


@pytest.mark.skipif(not BUILD.exists(), reason="it installs what `make build` builds")
def test_the_example_builds_and_draws_what_the_command_draws(tmp_path):
    def run(*arguments):
        subprocess.run(list(map(str, arguments)), cwd=tmp_path, check=True)

    run("cmake", "--install", BUILD, "--component", "library", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    shutil.copytree(ROOT / "examples" / "cpp", tmp_path / "source")
    run("cmake", "-S", "source", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "build")
    lora, prompt = SAMPLES / "stripes.safetensors", "a green star on a white background"
    run("build/draw", SHAPES, lora, prompt)

    command = [prefix / "bin/flyweight", "generate", "--model", SHAPES, "-p", prompt, "--seed", 1]
    for name, options in (("styled", ["--lora", f"{lora}:0.8"]), ("plain", [])):
        run(*command, "--quantize", "int8", *options, "-o", "command.png")
        assert np.array_equal(*(pixels_of(tmp_path / f"{n}.png") for n in (name, "command")))
