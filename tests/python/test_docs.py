"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from flux_folders import SAMPLES, SHAPES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), SAMPLES / "README.md"]

# The sample's files stand in for FLUX.1's.
STAND_INS = {
    "flux1-dev.safetensors": SHAPES / "transformer/diffusion_pytorch_model.safetensors",
    "t5xxl_fp8_e4m3fn_scaled.safetensors": SHAPES / "text_encoder_2/model.safetensors",
    "clip_l.safetensors": SHAPES / "text_encoder/model.safetensors",
    "ae.safetensors": SHAPES / "vae/diffusion_pytorch_model.safetensors",
    "style.safetensors": SAMPLES / "stripes.safetensors",
    "FLUX.1-schnell": SHAPES,
    "samples": SAMPLES,
}

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_examples_run(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, target in STAND_INS.items():
        Path(name).symlink_to(target)
    names = {}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "flyweight":
            configs = ["--base", SHAPES] if "--tokenizers" in arguments else []
            result = command(*arguments, *configs)
            assert result.returncode == 0, f"{line}\n{result.stderr}"
    example = (ROOT / "examples/cpp/draw.cc").read_text()
    assert all(line in example for code in blocks(page, "cpp") for line in code.splitlines())


def test_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]
