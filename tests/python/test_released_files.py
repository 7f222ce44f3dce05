"""Files that released versions wrote. They are never written again, and must always open."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import flyweight as fw
import packed

RELEASES = sorted((Path(__file__).parents[1] / "data" / "released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_saved_model_opens_whole(release):
    """It has a layer of each layout. Their values are as gguf and comfy-kitchen decode them."""
    values = load_file(release / "values.safetensors")
    model = packed.tree(values)
    assert len(fw.load(model, release / "saved.safetensors").converted) == len(values)
    packed.assert_holds(model, values)
