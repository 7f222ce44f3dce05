import os
import subprocess

import pytest
import torch
from hypothesis import settings

from flyweight import _core
from support import quantized_pair, small_net

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--executable", help="test this `flyweight` executable, not the package's")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("There is no GPU.")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        matmul = torch.backends.cuda.matmul
        monkeypatch.setattr(matmul, "allow_bf16_reduced_precision_reduction", False)
    return request.param


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def pair():
    """A small model in FP8, and a plain one with the same values."""
    return quantized_pair(small_net(), "fp8_e4m3")


@pytest.fixture
def compilations():
    """A torch.compile back end that lists the graphs it is given."""

    class Counter(list):
        def __call__(self, graph, inputs):
            self.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        __hash__ = object.__hash__
        __eq__ = object.__eq__

    torch._dynamo.reset()
    return Counter()


@pytest.fixture
def command(capfd, pytestconfig):
    """Runs `flyweight` in this process, which spares each test the start of another."""

    def run(*arguments):
        capfd.readouterr()
        words = [os.fsencode(str(argument)) for argument in arguments]
        executable = pytestconfig.getoption("executable")
        status = subprocess.call([executable, *words]) if executable else _core.run_command(words)
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return run
