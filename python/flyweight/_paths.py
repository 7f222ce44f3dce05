"""From what a user writes to a file on disk."""

import errno
import glob
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]

ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")

_HUB_REFERENCE = re.compile(
    r"(?P<explicit>hf://|https://huggingface\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:(?:blob|resolve|tree)/(?P<revision>[^/]+)/)?(?P<file>[^?]+?))?/?(?:\?.*)?"
)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, not {type(path).__name__}.")
    if not os.fspath(path):
        raise ValueError("The path is empty.")
    return Path(path).expanduser()


def _find(reference: PathLike, search_paths: Iterable[PathLike]) -> Path | re.Match[str]:
    """The file or folder on disk, or else the parts of a hub reference."""
    path = as_path(reference)
    folders = [as_path(folder) for folder in search_paths]
    for candidate in [path, *(folder / path for folder in folders)]:
        for spelling in (candidate, Path(f"{candidate}.safetensors")):
            if spelling.exists():
                return spelling
    hub = _HUB_REFERENCE.fullmatch(reference) if isinstance(reference, str) else None
    if hub is None or ".." in path.parts or (not hub["explicit"] and _looks_local(path, folders)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(reference))
    return hub


def find_adapter(reference: PathLike, search_paths: Iterable[PathLike]) -> Path:
    """Looks on disk, in the folders given and in the hub's cache, and only then downloads."""
    found = _find(reference, search_paths)
    if isinstance(found, Path):
        return found
    if found["file"] and not _is_file_name(found["file"]):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(reference))
    return _adapter_from_hub(found["repo"], found["revision"], found["file"])


def find_model(reference: PathLike, class_name: str) -> Path:
    """Looks on disk, and then on the hub. Of a pipeline there, it takes this class's model."""
    found = _find(reference, ())
    if isinstance(found, Path):
        return found
    repo, revision, part = found["repo"], found["revision"], found["file"]
    if part and _is_file_name(part):
        return _fetch(repo, revision, part)
    return _folder_from_hub(repo, revision, part or _folder_of_class(repo, revision, class_name))


def _is_file_name(name: str) -> bool:
    return Path(name).suffix.lower() in (".safetensors", ".sft", ".gguf")


def _looks_local(path: Path, folders: list[Path]) -> bool:
    """A mistyped local path must not be sent to a server, or fetch a stranger's file."""
    is_file_in_folder = len(path.parts) == 2 and bool(re.search(r"\.[A-Za-z]+$", path.name))
    return is_file_in_folder or any((top / path.parts[0]).is_dir() for top in [Path(), *folders])


def _fetch(repo: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repo, name, revision=revision)
    return Path(
        cached if isinstance(cached, str) else hf_hub_download(repo, name, revision=revision)
    )


def _snapshot(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))


def _folder_of_class(repo: str, revision: str | None, class_name: str) -> str:
    """Empty unless the repository is a pipeline with a folder for each model."""
    root = _snapshot(repo, revision, ["model_index.json", "config.json"])
    if (root / "config.json").exists() or not (root / "model_index.json").exists():
        return ""
    parts = json.loads((root / "model_index.json").read_bytes())
    folders = [
        name for name, kind in parts.items() if isinstance(kind, list) and class_name in kind
    ]
    if len(folders) != 1:
        raise ValueError(
            f"The pipeline {repo} has {len(folders)} models of the class {class_name}. "
            f"Name a folder, as in '{repo}/transformer'."
        )
    return str(folders[0])


def _folder_from_hub(repo: str, revision: str | None, folder: str) -> Path:
    """Downloads one model's weights, without their variants or pickles."""
    patterns = [
        f"{glob.escape(folder)}/{stem}{ending}".lstrip("/")
        for stem in ("diffusion_pytorch_model", "model")
        for ending in (".safetensors", ".safetensors.index.json", "-?????-of-?????.safetensors")
    ]
    path = _snapshot(repo, revision, patterns) / folder
    if not any(path.glob("*.safetensors")):
        raise ValueError(
            f"{repo}/{folder} has no safetensors weights under their usual names. "
            f"Name a file, as in '{repo}/FILE.safetensors'."
        )
    return path


def _adapter_from_hub(repo: str, revision: str | None, file: str | None) -> Path:
    from huggingface_hub import list_repo_files, try_to_load_from_cache

    if file is None:
        usual = [f"{stem}.safetensors" for stem in ADAPTER_STEMS]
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
        _fetch(repo, revision, Path(file).with_name("adapter_config.json").as_posix())
    return _fetch(repo, revision, file)
