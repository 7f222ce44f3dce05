"""What comes before Flyweight's compiled code. Apart from the package, which imports torch."""

import os
import signal
import sys
from importlib.metadata import distribution, version
from importlib.util import find_spec
from pathlib import Path


def _installed(name: str) -> Path:
    return Path(str(distribution("flyweight").locate_file(f"flyweight/{name}")))


def require_torch_of_build(running: str) -> None:
    """Loading the compiled code with any other torch could crash."""
    built_for = _installed("built_for_torch.txt").read_text().strip()
    if built_for.split(".")[:2] != running.split(".")[:2]:
        raise ImportError(
            f"Flyweight was built for torch {built_for}, but this is torch {running}. Rebuild it "
            "in its source folder: pip install scikit-build-core && "
            "pip install --no-build-isolation --no-deps --force-reinstall ."
        )


def run_executable() -> None:
    """Becomes the `flyweight` executable, which spares the seconds that importing torch takes."""
    try:
        require_torch_of_build(version("torch"))
    except ImportError as error:
        sys.exit(f"flyweight: {error}")
    torch = find_spec("torch")
    assert torch and torch.origin
    libraries = (Path(torch.origin).parent / "lib/libc10.so").resolve().parent
    search_path = [str(libraries), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = ":".join(search_path)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(_installed("flyweight"), sys.argv)
