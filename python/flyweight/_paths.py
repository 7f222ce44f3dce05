"""From what a user writes to a file on disk."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]

_HUB_REFERENCE = re.compile(
    r"(?P<explicit>hf://|https://huggingface\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>[^?]+?\.safetensors))?/?(?:\?.*)?"
)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, not {type(path).__name__}.")
    if not os.fspath(path):
        raise ValueError("The path is empty.")
    return Path(path).expanduser()


def find_adapter(reference: PathLike, search_paths: Iterable[PathLike]) -> Path:
    """Looks on disk, in the folders given and in the hub's cache, and only then downloads."""
    path = as_path(reference)
    folders = [as_path(folder) for folder in search_paths]
    hub = _HUB_REFERENCE.fullmatch(reference) if isinstance(reference, str) else None
    candidates = [path, *(folder / path for folder in folders)]
    for candidate in candidates:
        for spelling in (candidate, Path(f"{candidate}.safetensors")):
            if spelling.exists():
                return spelling
    if hub is None or (not hub["explicit"] and _looks_local(path, folders)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(reference))
    return _from_hub(hub["repo"], hub["revision"], hub["file"])


def _looks_local(path: Path, folders: list[Path]) -> bool:
    """A mistyped local path must not be sent to a server, or fetch a stranger's file."""
    is_file_in_folder = len(path.parts) == 2 and path.suffix.lower() == ".safetensors"
    return is_file_in_folder or any((top / path.parts[0]).is_dir() for top in [Path(), *folders])


def _from_hub(repo: str, revision: str | None, file: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    def fetch(name: str) -> Path:
        cached = try_to_load_from_cache(repo, name, revision=revision)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(repo, name, revision=revision)
        )

    if file is None:
        usual = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
        files = [
            n for n in usual if isinstance(try_to_load_from_cache(repo, n, revision=revision), str)
        ]
        files = files or [
            n for n in list_repo_files(repo, revision=revision) if n.endswith(".safetensors")
        ]
        files = [name for name in files if name in usual] or files
        if len(files) != 1:
            raise ValueError(
                f"{repo} has {len(files)} safetensors files. "
                f"Name one, as in '{repo}/FILE.safetensors'."
            )
        file = files[0]
    if Path(file).stem == "adapter_model":
        fetch(Path(file).with_name("adapter_config.json").as_posix())
    return fetch(file)
